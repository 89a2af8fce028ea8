//! What `hilt check --timings --tune` tunes: the layers of a model, as they are loaded for serving.

use std::path::Path;
use std::time::Duration;

use hilt_kernels::{Cuda, Dtype, Quantization, TileTable};

use crate::StartError;
use crate::engine::{CacheLayout, KvType};
use crate::model::{self, Checkpoint, Decoder, DecoderOptions, ModelSpec, Preset};

/// Tunes the tiles for the model in `folder`, or else for the models that the timings have, with this `quantization`. Gives the
/// device's table with their entries. `tiny` is for the simulator.
pub fn tune_cuda(
    gpu: &mut Cuda,
    folder: Option<&Path>,
    quantization: Quantization,
    tiny: bool,
) -> Result<TileTable, StartError> {
    let load = |gpu: &mut Cuda| {
        if let Some(folder) = folder {
            let (model, checkpoint) = model::open(folder)?;
            return load_layers(gpu, &model, &checkpoint, quantization);
        }
        let models = Preset::ALL.map(|preset| preset.scaled_down(1, if tiny { 64 } else { 1 }));
        models.iter().try_for_each(|model| load_layers(gpu, &model.spec(), &Checkpoint::random(1.0), quantization))
    };
    match tiny {
        true => gpu.tune(load, 8, 1, Duration::ZERO),
        false => gpu.tune(load, usize::MAX, 200 << 20, Duration::from_micros(400)),
    }
}

fn load_layers(
    gpu: &mut Cuda,
    model: &ModelSpec,
    checkpoint: &Checkpoint,
    quantization: Quantization,
) -> Result<(), StartError> {
    let places = CacheLayout::new(model, gpu).places(KvType { floats: Dtype::Bf16, integers: None, is_fp8: false });
    let options = DecoderOptions { quantization, ..DecoderOptions::default() };
    Decoder::load(gpu, model, checkpoint, options, &places).map(drop)
}
