//! The files in which `transformers` keeps a model's image processor, and the keys that all processors share.

use std::path::Path;

use fast_image_resize::{FilterType, ResizeAlg};
use hilt_executor::Normalization;
use hilt_executor::model::{LoadError, read_optional_json};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::processors::{FAMILIES, Family, ProcessorKeys};

const PROCESSOR_FILE: &str = "processor_config.json";
/// Before version 5, `transformers` kept the image processor's keys in a file of their own.
const IMAGE_PROCESSOR_FILE: &str = "preprocessor_config.json";
pub(crate) const PROCESSOR_FILES: [&str; 2] = [PROCESSOR_FILE, IMAGE_PROCESSOR_FILE];

#[derive(Default, Deserialize)]
struct ModelKeys {
    model_type: Option<String>,
    vision_config: Option<Value>,
}

/// The family of the model in `folder`, if it has a vision encoder that Hilt can make images for.
pub(super) fn family_of(folder: &Path) -> Result<Option<&'static Family>, LoadError> {
    // A GGUF file holds no vision encoder.
    if !folder.is_dir() {
        return Ok(None);
    }
    let keys: ModelKeys = read_optional_json(&folder.join("config.json"))?;
    let Some(model_type) = keys.vision_config.and(keys.model_type) else { return Ok(None) };
    Ok(FAMILIES.iter().find(|family| family.model_types.contains(&model_type.as_str())))
}

/// Whether the config in `folder` describes a vision model.
pub(crate) fn has_vision_encoder(folder: &Path) -> Result<bool, LoadError> {
    Ok(family_of(folder)?.is_some())
}

/// Merges the family's defaults, the processor's keys and the image processor's keys, in that order. Returns `None` if
/// the model has no image processor.
pub(super) fn read_keys(folder: &Path, family: &Family) -> Result<Option<ProcessorKeys>, LoadError> {
    let mut processor: Map<String, Value> = read_optional_json(&folder.join(PROCESSOR_FILE))?;
    let image_processor = match processor.remove("image_processor") {
        Some(Value::Object(keys)) => keys,
        _ => read_optional_json(&folder.join(IMAGE_PROCESSOR_FILE))?,
    };
    if image_processor.is_empty() {
        return Ok(None);
    }
    let mut keys = ProcessorKeys::default();
    keys.set((family.defaults)().as_object().unwrap_or(&Map::new()));
    keys.set(&processor);
    keys.set(&image_processor);
    Ok(Some(keys))
}

/// How pixels are resampled, and what their bytes stand for.
#[derive(Clone, Copy)]
pub(super) struct PixelFormat {
    pub(super) resampling: ResizeAlg,
    pub(super) normalization: Normalization,
}

#[derive(Deserialize)]
struct PixelKeys {
    do_resize: Option<bool>,
    /// One of Pillow's filters.
    resample: u8,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    do_normalize: Option<bool>,
    image_mean: PerChannel,
    image_std: PerChannel,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected one number or three")]
enum PerChannel {
    Same(f64),
    Each([f64; 3]),
}

impl PerChannel {
    fn of(self, channel: usize) -> f64 {
        match self {
            Self::Same(value) => value,
            Self::Each(values) => values[channel],
        }
    }
}

impl PixelFormat {
    pub(super) fn new(keys: &ProcessorKeys) -> Result<Self, String> {
        let keys: PixelKeys = keys.read()?;
        if keys.do_resize == Some(false) {
            return Err("`do_resize: false` is not supported".into());
        }
        let resampling = match keys.resample {
            0 => ResizeAlg::Nearest,
            1 => ResizeAlg::Convolution(FilterType::Lanczos3),
            2 => ResizeAlg::Convolution(FilterType::Bilinear),
            // Catmull-Rom is Pillow's bicubic filter, and torchvision's when it antialiases.
            3 => ResizeAlg::Convolution(FilterType::CatmullRom),
            other => return Err(format!("`resample: {other}` is not supported")),
        };
        let rescale = if keys.do_rescale == Some(false) { 1.0 } else { keys.rescale_factor.unwrap_or(1.0 / 255.0) };
        let (mean, std) = match keys.do_normalize {
            Some(false) => (PerChannel::Same(0.0), PerChannel::Same(1.0)),
            _ => (keys.image_mean, keys.image_std),
        };
        let scale: [f32; 3] = std::array::from_fn(|channel| (rescale / std.of(channel)) as f32);
        let offset = std::array::from_fn(|channel| (-mean.of(channel) / std.of(channel)) as f32);
        if !scale.iter().all(|scale| scale.is_normal()) {
            return Err("`image_std` and `rescale_factor` must not be 0".into());
        }
        Ok(Self { resampling, normalization: Normalization { scale, offset } })
    }
}
