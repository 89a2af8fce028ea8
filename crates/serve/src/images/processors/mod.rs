//! The image processors of `transformers`, one file for each. A processor only works out sizes and text.

mod gemma3;
mod gemma4;
mod idefics3;
mod qwen2_vl;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::layout::{Layout, Size};

pub(super) const FAMILIES: &[Family] = &[gemma3::FAMILY, gemma4::FAMILY, idefics3::FAMILY, qwen2_vl::FAMILY];

/// The models that share a processor.
pub(super) struct Family {
    pub(super) model_types: &'static [&'static str],
    /// The defaults that `transformers` uses for keys missing from the files. Special tokens use their names in the
    /// tokenizer's config.
    pub(super) defaults: fn() -> Value,
    /// The keys that `mm_processor_kwargs` may set.
    pub(super) adjustable_keys: &'static [&'static str],
    pub(super) build: fn(&ProcessorKeys) -> Result<Box<dyn Processor>, String>,
}

pub(super) trait Processor: Send + Sync {
    fn tokens(&self) -> ImageTokens;

    /// The most tokens that one tile of any picture fills.
    fn max_tile_tokens(&self) -> usize;

    /// Computes a picture's layout. Neither side of `picture` may be 0. `is_low_detail` selects a layout with few
    /// tokens.
    fn layout(&self, picture: Size, is_low_detail: bool) -> Result<Layout, String>;
}

/// The special tokens around an image.
#[derive(Clone)]
pub(crate) struct ImageTokens {
    /// The token that the processor looks for in a rendered prompt, and replaces with a layout's text.
    pub(crate) marker: String,
    /// All that the model's own chat template writes for an image. It has `marker` once.
    pub(crate) template_text: String,
    /// The token whose embeddings the encoder's outputs replace.
    pub(crate) placeholder: String,
    /// The tokens before and after the placeholders.
    pub(crate) delimiters: [String; 2],
}

/// The settings of a processor, by the names that `transformers` gives them.
#[derive(Clone, Default)]
pub(super) struct ProcessorKeys(Map<String, Value>);

impl ProcessorKeys {
    /// Merges in `keys`. A null value leaves the existing value unchanged.
    pub(super) fn set(&mut self, keys: &Map<String, Value>) {
        // The older names of the bounds in `size` would otherwise beat a `size` that is given later.
        if keys.get("size").is_some_and(Value::is_object) {
            self.0.retain(|key, _| key != "min_pixels" && key != "max_pixels");
        }
        self.0.extend(keys.clone().into_iter().filter(|(_, value)| !value.is_null()));
    }

    pub(super) fn read<T: DeserializeOwned>(&self) -> Result<T, String> {
        serde_path_to_error::deserialize(&self.0).map_err(|error| error.to_string())
    }
}
