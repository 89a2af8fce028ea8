//! The keys of each method's quantization config. All that Hilt cannot compute is refused here, before any weights are needed.
//!
//! Settings for activations are ignored. Settings for the KV cache matter only for interpreting its scales.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::scheme::{Method, Scheme};
use crate::files::json;

pub(super) type Keys = Map<String, Value>;

fn settings<T: DeserializeOwned>(keys: &Keys) -> Result<T, String> {
    json::from_object(keys).map_err(|cause| format!("has a broken config: {cause}"))
}

/// Refuses a setting that is there and has none of the supported values.
fn check_choice(key: &str, value: Option<&str>, supported: &[&str]) -> Result<(), String> {
    match value {
        Some(value) if !supported.iter().any(|known| known.eq_ignore_ascii_case(value)) => {
            Err(format!("is not supported with the {key} `{value}`; supported: {}", supported.join(", ")))
        }
        _ => Ok(()),
    }
}

pub(super) fn fp8(keys: &Keys) -> Result<Scheme, String> {
    #[derive(Deserialize)]
    struct Settings {
        fmt: Option<String>,
        weight_block_size: Option<[u32; 2]>,
    }
    let Settings { fmt, weight_block_size } = settings(keys)?;
    check_choice("fmt", fmt.as_deref(), &["e4m3", "float8_e4m3fn"])?;
    let mut scheme = Scheme::new(Method::Fp8);
    scheme.allow_block(weight_block_size)?;
    Ok(scheme)
}

pub(super) fn modelopt(keys: &Keys) -> Result<Scheme, String> {
    const ALGORITHMS: [&str; 6] =
        ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"];
    #[derive(Deserialize)]
    struct Settings {
        quant_algo: Option<String>,
        group_size: Option<i64>,
        /// The settings of each layer, if they differ.
        quantized_layers: Option<BTreeMap<String, Settings>>,
    }
    // `hf_quant_config.json` nests the keys that `config.json` has at the top.
    let keys = keys.get("quantization").and_then(Value::as_object).unwrap_or(keys);
    let all: Settings = settings(keys)?;
    let mut scheme = Scheme::new(Method::ModelOpt);
    scheme.kv_scale_factor = modelopt_kv_scale_factor(keys);
    // These are the sizes of NVFP4's groups and of FP8's blocks, which a config need not state.
    scheme.allow_group_size(Some(16))?;
    scheme.allow_block(Some([128, 128]))?;
    for layer in all.quantized_layers.iter().flat_map(BTreeMap::values).chain([&all]) {
        check_choice("quant_algo", layer.quant_algo.as_deref(), &ALGORITHMS)?;
        scheme.allow_group_size(layer.group_size.filter(|&size| size != 0))?;
    }
    Ok(scheme)
}

/// The factor that converts ModelOpt's KV scales to FP8 scales. Scales for an NVFP4 cache allow for its codes, which go
/// up to 6, on top of FP8's range.
fn modelopt_kv_scale_factor(keys: &Keys) -> f32 {
    let is_nvfp4 = |kind: &Value| kind["num_bits"] == 4 || kind.as_str().is_some_and(|name| name.starts_with("NVFP4"));
    let mut kinds = ["kv_cache_quant_algo", "kv_cache_scheme"].into_iter().filter_map(|key| keys.get(key));
    if kinds.any(is_nvfp4) { 6.0 } else { 1.0 }
}

pub(super) fn compressed_tensors(keys: &Keys) -> Result<Scheme, String> {
    const FORMATS: [&str; 7] = [
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "nvfp4-pack-quantized",
        "mixed-precision",
        "dense",
    ];
    #[derive(Deserialize)]
    struct Settings {
        format: Option<String>,
        config_groups: Option<BTreeMap<String, Group>>,
        sparsity_config: Option<Sparsity>,
        transform_config: Option<Keys>,
    }
    #[derive(Deserialize)]
    struct Group {
        format: Option<String>,
        weights: Option<Weights>,
    }
    #[derive(Deserialize)]
    struct Weights {
        num_bits: usize,
        group_size: Option<i64>,
        block_structure: Option<[u32; 2]>,
        symmetric: Option<bool>,
        actorder: Option<Value>,
    }
    #[derive(Deserialize)]
    struct Sparsity {
        format: Option<String>,
    }

    let Settings { format, config_groups, sparsity_config, transform_config } = settings(keys)?;
    check_choice("format", format.as_deref(), &FORMATS)?;
    check_choice("sparsity format", sparsity_config.and_then(|sparsity| sparsity.format).as_deref(), &["dense"])?;
    if transform_config.is_some_and(|transforms| !transforms.is_empty()) {
        return Err("is not supported with a transform_config, which rotates a layer's inputs".into());
    }
    let mut scheme = Scheme::new(Method::CompressedTensors);
    let groups: Vec<_> = config_groups.into_iter().flat_map(BTreeMap::into_values).collect();
    for group in &groups {
        check_choice("format", group.format.as_deref(), &FORMATS)?;
    }
    let all_weights: Vec<_> = groups.into_iter().filter_map(|group| group.weights).collect();
    for weights in &all_weights {
        scheme.allow_bits(weights.num_bits, &[4, 8])?;
        scheme.allow_group_size(weights.group_size)?;
        scheme.allow_block(weights.block_structure)?;
    }
    let holds_for_all = |holds: fn(&Weights) -> bool| !all_weights.is_empty() && all_weights.iter().all(holds);
    scheme.needs_zero_points = holds_for_all(|weights| weights.symmetric == Some(false));
    scheme.needs_group_index = holds_for_all(|weights| weights.actorder.as_ref().is_some_and(|order| order == "group"));
    Ok(scheme)
}

pub(super) fn awq(keys: &Keys) -> Result<Scheme, String> {
    #[derive(Deserialize)]
    struct Settings {
        bits: Option<usize>,
        w_bit: Option<usize>,
        group_size: Option<i64>,
        q_group_size: Option<i64>,
        version: Option<String>,
        format: Option<String>,
    }
    let Settings { bits, w_bit, group_size, q_group_size, version, format } = settings(keys)?;
    check_choice("version", version.or(format).as_deref(), &["gemm"])?;
    let mut scheme = Scheme::new(Method::Awq);
    scheme.allow_bits(bits.or(w_bit).ok_or("is not supported without `bits`")?, &[4])?;
    scheme.allow_group_size(group_size.or(q_group_size).or(Some(128)))?;
    Ok(scheme)
}

pub(super) fn gptq(keys: &Keys) -> Result<Scheme, String> {
    const WIDTHS: [usize; 4] = [2, 3, 4, 8];
    #[derive(Deserialize)]
    struct Settings {
        bits: Option<usize>,
        group_size: Option<i64>,
        checkpoint_format: Option<String>,
        format: Option<String>,
        desc_act: Option<bool>,
        static_groups: Option<bool>,
        is_marlin_format: Option<bool>,
        pack_dtype: Option<String>,
        /// Other settings for the modules that match each pattern.
        dynamic: Option<BTreeMap<String, Value>>,
    }
    let all: Settings = settings(keys)?;
    let marlin = all.is_marlin_format.is_some_and(|is_marlin| is_marlin).then_some("marlin");
    let format = marlin.or(all.checkpoint_format.as_deref()).or(all.format.as_deref());
    check_choice("checkpoint_format", format, &["gptq", "gptq_v2"])?;
    check_choice("pack_dtype", all.pack_dtype.as_deref(), &["int32"])?;

    let zeros_are_one_less = format.is_none_or(|format| format.eq_ignore_ascii_case("gptq"));
    let mut scheme = Scheme::new(Method::Gptq { zeros_are_one_less });
    scheme.allow_bits(all.bits.ok_or("is not supported without `bits`")?, &WIDTHS)?;
    scheme.allow_group_size(all.group_size.or(Some(128)))?;
    scheme.needs_group_index =
        all.desc_act == Some(true) && all.static_groups != Some(true) && all.group_size != Some(-1);
    for overrides in all.dynamic.iter().flat_map(BTreeMap::values).filter_map(Value::as_object) {
        let Settings { bits, group_size, .. } = settings(overrides)?;
        // Some tools list the layers that they leave alone as having 16 bits.
        if let Some(bits @ ..16) = bits {
            scheme.allow_bits(bits, &WIDTHS)?;
        }
        scheme.allow_group_size(group_size)?;
    }
    Ok(scheme)
}
