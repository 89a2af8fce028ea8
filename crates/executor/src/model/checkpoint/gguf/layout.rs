//! Where llama.cpp's converter puts each tensor of `transformers`, and in what shape.

use std::ops::Range;

/// The names of modules in `transformers` and in GGUF. Those that do not start with `model` or `lm_head` are within a layer.
///
/// A parameter that is neither a `weight` nor a `bias`, such as `mamba.D`, is listed with its full GGUF name. Tensors
/// that only the converter creates, such as `k_b_proj`, get a name in the style of `transformers`.
const NAMES: &[(&str, &str)] = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
    ("self_attn.k_b_proj", "attn_k_b"),
    ("self_attn.v_b_proj", "attn_v_b"),
    ("mamba.in_proj", "ssm_in"),
    ("mamba.conv1d", "ssm_conv1d"),
    ("mamba.dt_bias", "ssm_dt.bias"),
    ("mamba.A", "ssm_a"),
    ("mamba.D", "ssm_d"),
    ("mamba.norm", "ssm_norm"),
    ("mamba.out_proj", "ssm_out"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
    ("eh_proj", "nextn.eh_proj"),
    ("enorm", "nextn.enorm"),
    ("hnorm", "nextn.hnorm"),
    ("embed_tokens", "nextn.embed_tokens"),
    ("shared_head.norm", "nextn.shared_head_norm"),
    ("shared_head.head", "nextn.shared_head_head"),
];

/// Qwen keeps multi-token prediction in a module `mtp`. These are its parts, with the names that DeepSeek gives them.
const MTP_MODULES: [(&str, &str); 4] = [
    ("mtp.fc", "eh_proj"),
    ("mtp.pre_fc_norm_embedding", "enorm"),
    ("mtp.pre_fc_norm_hidden", "hnorm"),
    ("mtp.norm", "shared_head.norm"),
];

/// How one GGUF file's tensor names and layout differ from the usual conversion.
#[derive(Clone)]
pub(crate) struct GgufLayout {
    /// The family's own name mappings, which take precedence over the usual ones.
    pub(crate) names: &'static [(&'static str, &'static str)],
    /// The length of a head, if the two halves of each query head and key head have been interleaved.
    pub(crate) interleaved_head: Option<usize>,
    /// The blocks for multi-token prediction, which follow the model's layers.
    pub(crate) draft_blocks: Range<usize>,
}

/// Where a tensor of `transformers` is in the file.
pub(super) struct Place {
    pub(super) name: String,
    /// The part of `name` that appears in a table of name mappings.
    listed_name: &'static str,
    /// The expert's index, if the stored tensor stacks all the experts.
    pub(super) expert: Option<usize>,
}

impl GgufLayout {
    pub(super) fn place(&self, name: &str) -> Option<Place> {
        let (module, suffix) = match name.rsplit_once('.') {
            Some((module, "weight" | "bias")) => name.split_at(module.len()),
            _ => (name, ""),
        };
        let (prefix, module) = match self.block_of(module) {
            Some((block, module)) => (format!("blk.{block}."), module),
            None => (String::new(), module),
        };
        let (expert, module) = match module.strip_prefix("mlp.experts.").and_then(|rest| rest.split_once('.')) {
            Some((index, projection)) => (Some(index.parse().ok()?), format!("mlp.experts.{projection}")),
            None => (None, module.to_owned()),
        };
        let &(_, listed_name) = self.all_names().find(|(usual, _)| *usual == module)?;
        Some(Place { name: format!("{prefix}{listed_name}{suffix}"), listed_name, expert })
    }

    /// The block that a module is in, and the module's name within that block.
    fn block_of<'a>(&self, module: &'a str) -> Option<(usize, &'a str)> {
        let first_draft = self.draft_blocks.start;
        if let Some(&(_, within_block)) = MTP_MODULES.iter().find(|(name, _)| *name == module) {
            return Some((first_draft, within_block));
        }
        match module.strip_prefix("mtp.layers.") {
            Some(rest) => split_index(rest).map(|(index, module)| (first_draft + index, module)),
            None => split_index(module.strip_prefix("model.layers.")?),
        }
    }

    /// Whether a stored tensor is in a block for multi-token prediction.
    pub(super) fn is_draft_tensor(&self, stored: &str) -> bool {
        stored.strip_prefix("blk.").and_then(split_index).is_some_and(|(block, _)| self.draft_blocks.contains(&block))
    }

    /// Whether a stored tensor has a name in `transformers`.
    pub(super) fn is_listed(&self, stored: &str) -> bool {
        let within_block = stored.strip_prefix("blk.").and_then(split_index).map_or(stored, |(_, rest)| rest);
        let module = within_block.strip_suffix(".weight").or(within_block.strip_suffix(".bias"));
        self.all_names().any(|&(_, listed)| listed == within_block || Some(listed) == module)
    }

    fn all_names(&self) -> impl Iterator<Item = &'static (&'static str, &'static str)> {
        self.names.iter().chain(NAMES)
    }
}

impl Place {
    pub(super) fn is_query_or_key(&self) -> bool {
        matches!(self.listed_name, "attn_q" | "attn_k")
    }

    /// Converts a tensor's stored shape to the shape that the layers expect. The order of the elements is unchanged.
    pub(super) fn usual_shape(&self, stored: Vec<usize>) -> Vec<usize> {
        match (self.listed_name, &stored[..]) {
            ("ssm_conv1d" | "shortconv.conv", &[channels, taps]) => vec![channels, 1, taps],
            // A convolution with one tap has lost that dimension too.
            ("ssm_conv1d", &[channels]) if self.name.ends_with(".weight") => vec![channels, 1, 1],
            ("ssm_a" | "ssm_d", &[heads, 1]) => vec![heads],
            ("ssm_norm", &[groups, width]) => vec![groups * width],
            ("ffn_gate_inp_shexp", &[inputs]) => vec![1, inputs],
            ("attn_k_b" | "attn_v_b", &[heads, rows, inputs]) => vec![heads * rows, inputs],
            _ => stored,
        }
    }
}

/// Splits a name such as `3.attn_q` after its index.
fn split_index(name: &str) -> Option<(usize, &str)> {
    let (index, rest) = name.split_once('.')?;
    Some((index.parse().ok()?, rest))
}
