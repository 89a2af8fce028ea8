//! What the families with recurrent layers share.

use std::num::NonZeroU16;

use hilt_kernels::{MAX_CONVOLUTION_TAPS, RecurrentHeads};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::files::json;
use crate::model::hf_config::HfConfig;

/// A size, with the key that it came from, so that an error can name it.
pub(super) type Named = (&'static str, NonZeroU16);

/// The kinds of mixer in such a model, by the names that configs give them.
#[derive(Clone, Copy, PartialEq, Deserialize)]
pub(super) enum LayerType {
    #[serde(rename = "full_attention", alias = "attention")]
    Attention,
    #[serde(rename = "linear_attention", alias = "mamba", alias = "conv")]
    Recurrent,
}

/// The `layer_types` of a config, if it has them.
#[derive(Deserialize)]
pub(super) struct LayerTypes {
    layer_types: Option<Vec<LayerType>>,
}

impl LayerTypes {
    /// Removes `layer_types` from the config and parses it, since `HfConfig` knows only attention layer types.
    pub(super) fn take(json: &mut Map<String, Value>) -> Result<Self, String> {
        let types = json::from_object(json)?;
        json.remove("layer_types");
        Ok(types)
    }

    /// The type of each layer. If the config lists none, `has_attention(index)` decides.
    pub(super) fn or_else(
        self,
        config: &HfConfig,
        has_attention: impl Fn(usize) -> bool,
    ) -> Result<Vec<LayerType>, String> {
        let count = config.layer_count();
        let by_rule = |index| if has_attention(index) { LayerType::Attention } else { LayerType::Recurrent };
        match self.layer_types {
            Some(types) if types.len() != count => {
                Err(format!("layer_types must have one entry for each of the {count} layers"))
            }
            Some(types) => Ok(types),
            None => Ok((0..count).map(by_rule).collect()),
        }
    }
}

pub(super) fn recurrent_heads([key, value, key_dim]: [Named; 3], value_dim: usize) -> Result<RecurrentHeads, String> {
    let size = |(_, size): Named| usize::from(size.get());
    if !size(value).is_multiple_of(size(key)) {
        return Err(format!("{} ({}) is not a multiple of {} ({})", value.0, value.1, key.0, key.1));
    }
    let key_dim = at_most(key_dim, RecurrentHeads::MAX_KEY_DIM)?;
    Ok(RecurrentHeads { key: size(key), value: size(value), key_dim, value_dim, is_tiled: false })
}

/// The width of a convolution's kernel.
pub(super) fn taps(width: Named) -> Result<usize, String> {
    at_most(width, MAX_CONVOLUTION_TAPS)
}

/// The least and the most that Mamba's time step may be.
pub(super) fn time_step_limit(limit: Option<[f32; 2]>) -> Result<[f32; 2], String> {
    match limit.unwrap_or([0.0, f32::INFINITY]) {
        [least, most] if least.is_finite() && least <= most => Ok([least, most]),
        [least, most] => Err(format!("time_step_limit must be a range, but is from {least} to {most}")),
    }
}

pub(super) fn at_most((key, size): Named, limit: usize) -> Result<usize, String> {
    match usize::from(size.get()) {
        size if size <= limit => Ok(size),
        size => Err(format!("{key} ({size}) is above the limit of {limit}")),
    }
}

/// Moves a key that has an older name to its present one. As in `transformers`, the older name wins.
pub(super) fn rename_key(json: &mut Map<String, Value>, older: &str, present: &str) {
    if let Some(value) = json.remove(older).filter(|value| !value.is_null()) {
        json.insert(present.into(), value);
    }
}
