//! A draft head on a device. It shares the model's embeddings, output head, activations and KV pool.
//!
//! The model's step leaves its hidden states in a buffer, by [`DraftHead::capture`]. The head's own steps come after it.

mod eagle3;
mod hidden_states;
mod inputs;
mod mtp;

use hilt_kernels::{Batch, Device};

use self::eagle3::Eagle3Layer;
use self::hidden_states::HiddenStates;
use self::mtp::MtpLayer;
use super::embeddings::{Embeddings, load_table};
use super::loader::Loader;
use super::mixers::CachePlace;
use super::norm::RmsNorm;
use super::rotary::RotaryEmbeddings;
use super::scratch::{BufferId, Context};
use crate::error::StartError;
use crate::model::draft_head::{HeadKind, HeadSpec, Tap};

/// What a step of the head computes. If the batch has no picks, the step only writes the head's keys and values.
#[derive(Clone)]
pub(crate) struct HeadStep {
    /// The row at each position holds the token of the next position.
    pub(crate) batch: Batch,
    pub(crate) source: HiddenSource,
    /// For each row, the row of the source that has its hidden state.
    pub(crate) source_rows: Vec<usize>,
}

impl HeadStep {
    /// An empty step.
    pub(crate) fn new(source: HiddenSource) -> Self {
        Self { batch: Batch::default(), source, source_rows: Vec::new() }
    }
}

/// Where a step of the head finds its hidden states.
#[derive(Clone, Copy)]
pub(crate) enum HiddenSource {
    /// The model's latest step.
    Model,
    /// The head's latest step that had picks.
    Head,
}

pub(crate) struct DraftHead<D: Device> {
    hidden_states: HiddenStates<D>,
    /// `embed_tokens` and `lm_head` are `None` if the head uses the model's.
    embed_tokens: Option<D::Matrix>,
    lm_head: Option<D::Matrix>,
    /// The token of each logit of `lm_head`, if it has a vocabulary of its own.
    tokens: Option<D::Vector>,
    ropes: RotaryEmbeddings<D>,
    layer: Box<dyn HeadLayer<D>>,
    norm: RmsNorm<D>,
    /// Whether the next guess is given the output of `norm`, and not its input.
    passes_on_normed: bool,
    /// `[tokens, hidden]`: the hidden states for the next guess. They are kept between steps.
    passed_on: BufferId,
}

/// The layer in which the kinds of draft head differ. Its forward pass has the same two halves as a decoder layer's.
trait HeadLayer<D: Device>: Send {
    /// Writes the keys and values of each row's hidden state and embedding. The first buffer becomes the residual stream, and the
    /// second becomes working space.
    fn update_cache(&self, context: &mut Context<'_, D>, hidden: &mut D::Buffer, embeddings: &mut D::Buffer);
    fn add_outputs(&self, context: &mut Context<'_, D>, residual: &mut D::Buffer, normed: &mut D::Buffer);
}

impl<D: Device> DraftHead<D> {
    /// `loader` is scoped to the root of the checkpoint that holds the head, and uses the head's own `ModelSpec`.
    pub(crate) fn load(loader: &mut Loader<'_, D>, spec: &HeadSpec, place: CachePlace) -> Result<Self, StartError> {
        let hidden = spec.model.hidden;
        let mut ropes = RotaryEmbeddings::default();
        let mut embed_tokens = None;
        let mut lm_head = None;
        let (layer, norm, passes_on_normed): (Box<dyn HeadLayer<D>>, _, _) = match &spec.kind {
            HeadKind::Mtp(names) => {
                (Box::new(MtpLayer::load(loader, names, &mut ropes, place)?), names.final_norm.as_str(), true)
            }
            HeadKind::Eagle3(eagle3) => {
                if let Some(tokens) = eagle3.embeddings {
                    embed_tokens = Some(load_table(loader, "embed_tokens", [tokens, hidden], false)?);
                }
                if eagle3.has_lm_head {
                    lm_head = Some(load_table(loader, "lm_head", [spec.model.vocab, hidden], true)?);
                }
                let layer = Eagle3Layer::load(&mut loader.within(eagle3.layer), eagle3, &mut ropes, place)?;
                (Box::new(layer), "norm", eagle3.norms.norm_output)
            }
        };
        Ok(Self {
            hidden_states: HiddenStates::load(loader, spec)?,
            embed_tokens,
            lm_head,
            tokens: spec.vocab.as_ref().map(|vocab| loader.device.load_vector(&vocab.tokens())).transpose()?,
            ropes,
            layer,
            norm: RmsNorm::load(loader, norm)?,
            passes_on_normed,
            passed_on: loader.scratch.buffer("draft head's output", hidden),
        })
    }

    /// Saves the model's hidden states at this tap, if the head reads them. The model's step calls this at every tap,
    /// in order.
    pub(crate) fn capture(&self, context: &mut Context<'_, D>, tap: Tap, hidden: &D::Buffer) {
        self.hidden_states.capture(context, tap, hidden);
    }

    /// The last tap that the head reads.
    pub(crate) fn last_tap(&self) -> Tap {
        self.hidden_states.last_tap()
    }

    /// Submits one step. The two buffers are working space of `[tokens, hidden]`.
    pub(crate) fn forward(
        &self,
        context: &mut Context<'_, D>,
        HeadStep { batch, source, source_rows }: HeadStep,
        of_model: &Embeddings<D>,
        [residual, normed]: [&mut D::Buffer; 2],
    ) {
        let has_picks = !batch.picks.is_empty();
        context.device.begin(batch);
        let [source] = context.scratch.get([match source {
            HiddenSource::Model => self.hidden_states.buffer(),
            HiddenSource::Head => self.passed_on,
        }]);
        context.device.gather_rows(source, &source_rows, residual);
        match &self.embed_tokens {
            Some(table) => context.device.embed(table, normed),
            None => of_model.embed(context.device, normed),
        }

        self.ropes.compute_angles(context, &[]);
        self.layer.update_cache(context, residual, normed);
        if has_picks {
            self.layer.add_outputs(context, residual, normed);
            self.norm.forward(context.device, residual, normed);
            let [passed_on] = context.scratch.get([self.passed_on]);
            context.device.copy_columns(if self.passes_on_normed { normed } else { residual }, 0, passed_on);
        }
        match (&self.lm_head, &self.tokens) {
            (Some(lm_head), Some(tokens)) => context.device.submit_with_tokens(normed, lm_head, tokens),
            (Some(lm_head), None) => context.device.submit(normed, lm_head),
            (None, _) => of_model.submit(context.device, normed),
        }
    }
}
