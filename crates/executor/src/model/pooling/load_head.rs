//! Puts together the head of an embedding model or a reranker, and reads its weights.

use super::head::{HeadLayer, Nonlinearity, PoolingHead, PoolingMode};
use super::modules::{DenseModule, MODULES_FILE, ModelSettings, Module, read_modules};
use super::{Backbone, PoolingModel, Task};
use crate::files::LoadError;
use crate::model::checkpoint::Checkpoint;
use crate::model::encoder_spec::{ClassifierSpec, EncoderSpec};

impl PoolingModel {
    /// `answer_tokens` are the ids of `yes` and `no`, for a reranker whose files do not name them.
    pub(crate) fn load_head(
        &self,
        checkpoint: &Checkpoint,
        answer_tokens: Option<[u32; 2]>,
    ) -> Result<PoolingHead, LoadError> {
        let fault = |cause: &str| LoadError::new(&self.folder.join(MODULES_FILE), cause);
        let mut modules = read_modules(&self.folder)?.into_iter();
        let mut head = match (modules.next(), &self.backbone, self.task) {
            (Some(Module::Pooling { modes, includes_prompt }), ..) => {
                PoolingHead { includes_prompt, ..PoolingHead::new(modes, self.hidden()) }
            }
            (Some(Module::LogitScore { yes, no }), ..) => self.logit_score(checkpoint, yes, no)?,
            (Some(_), ..) => return Err(fault("a Pooling module must follow the Transformer")),
            // These are the heads that sentence-transformers gives a plain checkpoint.
            (None, Backbone::Encoder(_), Task::Embed) => PoolingHead::new(vec![PoolingMode::Mean], self.hidden()),
            (None, Backbone::Decoder(_), Task::Embed) => PoolingHead::new(vec![PoolingMode::LastToken], self.hidden()),
            (None, Backbone::Encoder(spec), _) => self.encoder_classifier(spec, checkpoint)?,
            (None, Backbone::Decoder(_), _) if self.is_classifier => self.decoder_classifier(checkpoint)?,
            (None, Backbone::Decoder(_), _) => {
                let missing =
                    || LoadError::new(&self.folder, "its tokenizer has no tokens `yes` and `no` to rerank by");
                let [yes, no] = answer_tokens.ok_or_else(missing)?;
                self.logit_score(checkpoint, yes, Some(no))?
            }
        };
        for module in modules {
            match module {
                Module::Dense(dense) => push_dense(&mut head, &dense)?,
                Module::Normalize => head.layers.push(HeadLayer::Normalize),
                _ => return Err(fault("only Dense and Normalize modules may follow the pooling")),
            }
        }
        let truncate_dim = ModelSettings::read(&self.folder)?.truncate_dim.map(|len| len.get() as usize);
        if let Some(len) = truncate_dim.filter(|&len| len < head.dimensions) {
            head.layers.push(HeadLayer::Truncate(len));
            head.dimensions = len;
        }
        Ok(head)
    }

    fn encoder_classifier(&self, spec: &EncoderSpec, checkpoint: &Checkpoint) -> Result<PoolingHead, LoadError> {
        let ClassifierSpec { takes_mean, dense, has_dense_bias, has_gelu, norm, output } = spec.classifier;
        let mode = if takes_mean { PoolingMode::Mean } else { PoolingMode::Cls };
        let mut head = PoolingHead::new(vec![mode], spec.hidden);
        push_linear(&mut head, checkpoint, dense, spec.hidden, has_dense_bias)?;
        head.layers.push(HeadLayer::Activation(if has_gelu { Nonlinearity::Gelu } else { Nonlinearity::Tanh }));
        if let Some(norm) = norm {
            let vector = |name: &str| checkpoint.floats(&format!("{norm}.{name}"), &[spec.hidden])?.to_f32();
            let bias = if spec.has_norm_bias { vector("bias")? } else { vec![0.0; spec.hidden] };
            head.layers.push(HeadLayer::LayerNorm { weight: vector("weight")?, bias, eps: spec.norm_eps });
        }
        push_linear(&mut head, checkpoint, output, self.labels, true)?;
        Ok(head)
    }

    fn decoder_classifier(&self, checkpoint: &Checkpoint) -> Result<PoolingHead, LoadError> {
        let mut head = PoolingHead::new(vec![PoolingMode::LastToken], self.hidden());
        head.padding_token = self.padding_token;
        push_linear(&mut head, checkpoint, "score", self.labels, false)?;
        Ok(head)
    }

    /// Builds a head that scores the `yes` logit minus any `no` logit. That is one small linear layer, so the rest of
    /// the output head is never read.
    fn logit_score(&self, checkpoint: &Checkpoint, yes: u32, no: Option<u32>) -> Result<PoolingHead, LoadError> {
        let fault = |cause: String| LoadError::new(&self.folder, cause);
        let Backbone::Decoder(spec) = &self.backbone else {
            return Err(fault("only a decoder has logits to score by".into()));
        };
        if spec.logit_softcap.is_some() {
            return Err(fault("a reranker whose logits are capped is not supported".into()));
        }
        let module =
            if spec.tied_embeddings && !checkpoint.has_matrix("lm_head") { "model.embed_tokens" } else { "lm_head" };
        let row_of = |token: u32| {
            if token as usize >= spec.vocab {
                return Err(fault(format!(
                    "the token {token} that it scores by is outside its vocabulary of {}",
                    spec.vocab
                )));
            }
            let row = checkpoint.matrix(module, spec.vocab, spec.hidden)?.select_rows(vec![token as usize]);
            row.to_f32().map_err(|cause| fault(cause.to_string()))
        };
        let mut weights = row_of(yes)?;
        for (weight, of_no) in weights.iter_mut().zip(no.map(row_of).transpose()?.unwrap_or_default()) {
            *weight -= of_no;
        }
        let mut head = PoolingHead::new(vec![PoolingMode::LastToken], spec.hidden);
        head.push_linear(weights, None);
        Ok(head)
    }
}

fn push_linear(
    head: &mut PoolingHead,
    checkpoint: &Checkpoint,
    module: &str,
    outputs: usize,
    has_bias: bool,
) -> Result<(), LoadError> {
    let weights = checkpoint.floats(&format!("{module}.weight"), &[outputs, head.dimensions])?.to_f32()?;
    let bias = has_bias.then(|| checkpoint.floats(&format!("{module}.bias"), &[outputs])?.to_f32()).transpose()?;
    head.push_linear(weights, bias);
    Ok(())
}

fn push_dense(head: &mut PoolingHead, dense: &DenseModule) -> Result<(), LoadError> {
    if dense.inputs != head.dimensions {
        let cause = format!("its in_features is {}, but the module before it gives {}", dense.inputs, head.dimensions);
        return Err(LoadError::new(&dense.folder, cause));
    }
    push_linear(head, &Checkpoint::in_folder(&dense.folder)?, "linear", dense.outputs, dense.has_bias)?;
    head.layers.extend(dense.activation.map(HeadLayer::Activation));
    Ok(())
}
