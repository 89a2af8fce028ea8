//! DeepSeek-V3's mixture of experts, which several families share: sigmoid routing by groups, beside shared experts.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::hf_config::{HfConfig, positive, size, top_k_routing};
use crate::model::spec::{DenseSpec, ExpertsSpec, RouterSpec};

/// The value of GGUF's `expert_gating_func` that means sigmoids.
pub(super) const SIGMOID_GATING: u32 = 2;

#[derive(Deserialize)]
struct Keys {
    num_experts_per_tok: NonZeroU32,
    moe_intermediate_size: NonZeroU32,
    n_shared_experts: u16,
    n_group: NonZeroU32,
    topk_group: NonZeroU32,
    norm_topk_prob: bool,
    routed_scaling_factor: f32,
}

/// The keys that could select another kind of mixture, with the values that select this one.
pub(super) fn fixed_keys() -> Value {
    json!({
        "scoring_func": ["sigmoid"],
        "expert_gating_func": [SIGMOID_GATING],
        "topk_method": ["noaux_tc"],
        "moe_layer_freq": [1],
    })
}

/// The experts are like `dense` but for their width.
pub(super) fn read(config: &HfConfig, dense: DenseSpec) -> Result<ExpertsSpec, String> {
    let keys: Keys = config.keys()?;
    let count = config.expert_count(["n_routed_experts", "num_local_experts"])?;
    let routing = top_k_routing(keys.num_experts_per_tok, count, keys.norm_topk_prob)?;
    let groups = size(keys.n_group);
    let top_groups = size(keys.topk_group);
    // A group is ranked by its best two experts.
    if !count.is_multiple_of(groups) || (groups > 1 && count / groups < 2) {
        return Err(format!("n_group ({groups}) must divide the {count} experts into equal groups of two or more"));
    }
    if top_groups > groups || count / groups * top_groups < routing.top_k {
        return Err(format!("topk_group ({top_groups}) must be at most n_group, and hold num_experts_per_tok experts"));
    }
    let scale = positive("routed_scaling_factor", keys.routed_scaling_factor)?;
    let expert = DenseSpec { intermediate: size(keys.moe_intermediate_size), ..dense };
    let shared_width = usize::from(keys.n_shared_experts) * expert.intermediate;
    Ok(ExpertsSpec {
        router: RouterSpec::Sigmoid { groups, top_groups, scale, has_bias: true },
        shared_expert: (shared_width > 0).then_some(DenseSpec { intermediate: shared_width, ..dense }),
        ..ExpertsSpec::new(count, expert, routing)
    })
}
