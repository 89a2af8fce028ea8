//! An encoder on a device: its embeddings, and a loop over its layers. It has no cache, so it owns its activations too.

mod embeddings;
mod layer;
mod weights;

use hilt_kernels::{Batch, Device, Input, LayerNorm, Quantization, Sequence, StepLimits};

use self::embeddings::EncoderEmbeddings;
use self::layer::{EncoderLayer, Stream};
use self::weights::load_norm;
use super::loader::{Loader, WeightTotals};
use super::rotary::RotaryEmbeddings;
use super::scratch::{Scratch, ScratchPlan};
use crate::PoolingInput;
use crate::error::StartError;
use crate::model::checkpoint::Checkpoint;
use crate::model::encoder_spec::EncoderSpec;

pub(crate) struct Encoder<D: Device> {
    embeddings: EncoderEmbeddings<D>,
    ropes: RotaryEmbeddings<D>,
    layers: Vec<EncoderLayer<D>>,
    /// Set if the layers have their norms first.
    final_norm: Option<LayerNorm<D::Vector>>,
    stream: Stream<D>,
    scratch: Scratch<D>,
}

impl<D: Device> Encoder<D> {
    /// Loads the weights, and allocates what steps within `limits` need.
    pub(crate) fn load(
        device: &mut D,
        spec: &EncoderSpec,
        checkpoint: &Checkpoint,
        quantization: Quantization,
        limits: StepLimits,
    ) -> Result<Self, StartError> {
        let mut scratch = ScratchPlan::default();
        let mut ropes = RotaryEmbeddings::default();
        let totals = &mut WeightTotals::default();
        let mut loader = Loader::new(device, &mut scratch, totals, checkpoint, spec, quantization);
        let prefix = spec.prefix_in(checkpoint);
        let embeddings = EncoderEmbeddings::load(&mut loader, &prefix)?;
        let mut layers = Vec::new();
        for index in 0..spec.layers.len() {
            let module = format!("{prefix}{}.{index}", spec.names.layers);
            layers.push(EncoderLayer::load(&mut loader.within(&module), index, &mut ropes)?);
        }
        let final_norm =
            spec.is_pre_norm.then(|| load_norm(&mut loader, &format!("{prefix}final_norm"))).transpose()?;

        // These are left from pretraining, or were saved by old versions of `transformers`.
        for module in ["pooler", "cls", "lm_head", "head", "decoder"] {
            loader.skip(module);
        }
        checkpoint.check_unused_tensors()?;

        device.reserve(limits)?;
        let stream = Stream {
            hidden: device.alloc_buffer(limits.rows, spec.hidden)?,
            spare: device.alloc_buffer(limits.rows, spec.hidden)?,
        };
        Ok(Self { embeddings, ropes, layers, final_norm, stream, scratch: scratch.alloc(device, limits.rows)? })
    }

    /// Begins a step, and gives the final hidden state of each token of each input.
    ///
    /// If `kept_rows` are given, it gives only those rows, in that order. The last MLP is then computed for them alone.
    pub(crate) fn encode(
        &mut self,
        device: &mut D,
        inputs: &[&PoolingInput],
        kept_rows: Option<&[usize]>,
        between_layers: &mut dyn FnMut(),
    ) -> &D::Buffer {
        let Self { embeddings, ropes, layers, final_norm, stream, scratch } = self;
        device.begin(batch_of(inputs.iter().map(|input| input.tokens.len())));
        embeddings.forward(device, inputs, [&mut stream.spare, &mut stream.hidden]);
        ropes.write_angles(device, scratch, &[]);
        for (index, layer) in layers.iter().enumerate() {
            layer.attend(device, scratch, stream);
            if let Some(rows) = kept_rows.filter(|_| index + 1 == layers.len()) {
                device.begin(batch_of(std::iter::repeat_n(1, rows.len())));
                stream.replace(|hidden, out| device.gather_rows(hidden, rows, out));
            }
            layer.feed_forward(device, scratch, stream);
            between_layers();
        }
        if let Some(norm) = final_norm {
            stream.replace(|hidden, out| device.layer_norm(hidden, norm, out));
        }
        &stream.hidden
    }
}

/// A step of whole sequences with these lengths. The device needs no tokens, since the embeddings are added by their indices.
pub(super) fn batch_of(lens: impl IntoIterator<Item = usize>) -> Batch {
    let sequences: Vec<_> = lens.into_iter().map(|len| Sequence { start: 0, len, blocks: Vec::new() }).collect();
    let rows = sequences.iter().map(|sequence| sequence.len).sum();
    Batch { tokens: vec![Input::Token(0); rows], sequences, picks: Vec::new() }
}
