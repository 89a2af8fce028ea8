//! A checkpoint's quantization config. All that Hilt cannot compute is refused here, before any weights are needed.
//!
//! What a config says of activations and of the KV cache is ignored. Hilt keeps both at least as precise as it asks.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use hilt_kernels::MIN_SPAN;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::files::{LoadError, json, read_optional_json};

/// The values of `quant_method` that work with every family.
pub(crate) const QUANT_METHODS: [&str; 5] = ["fp8", "modelopt", "compressed-tensors", "awq", "gptq"];

/// Older tools leave `config.json` as it was and write one of these. Each is listed with its method.
const SIDE_FILES: [(&str, &str); 3] =
    [("hf_quant_config.json", "modelopt"), ("quantize_config.json", "gptq"), ("quant_config.json", "awq")];

/// What a module's tensors cannot show. A config can treat layers differently, so it may allow several sizes.
#[derive(Debug)]
pub(crate) struct Scheme {
    pub(super) method: Method,
    /// The widths that packed integers may have.
    pub(super) bits: Vec<usize>,
    /// The numbers of inputs that may share a scale, other than a whole row.
    pub(super) group_sizes: Vec<usize>,
    /// The numbers of rows that may share a scale, other than one and all.
    pub(super) block_rows: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Method {
    Fp8,
    ModelOpt,
    CompressedTensors,
    Awq,
    Gptq { zeros_are_one_less: bool },
}

impl fmt::Display for Method {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Fp8 => "fp8",
            Self::ModelOpt => "modelopt",
            Self::CompressedTensors => "compressed-tensors",
            Self::Awq => "awq",
            Self::Gptq { .. } => "gptq",
        })
    }
}

type Keys = Map<String, Value>;

impl Scheme {
    /// The scheme of the model in `folder`. It has none if it is not quantized, or only in a way of its family's own.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>, LoadError> {
        #[derive(Default, Deserialize)]
        struct Config {
            quantization_config: Option<Keys>,
        }
        let file = folder.join("config.json");
        if let Some(keys) = read_optional_json::<Config>(&file)?.quantization_config {
            return Self::parse(&keys, None).map_err(|cause| LoadError::new(&file, cause));
        }
        for (name, method) in SIDE_FILES {
            let file = folder.join(name);
            if let Some(keys) = read_optional_json::<Option<Keys>>(&file)? {
                let scheme =
                    Self::parse(&keys, Some(method)).and_then(|scheme| scheme.ok_or_else(|| unknown_method(&keys)));
                return scheme.map(Some).map_err(|cause| LoadError::new(&file, cause));
            }
        }
        Ok(None)
    }

    /// The method that a `quantization_config` names, in lower case. ModelOpt has not always named itself.
    pub(crate) fn method_of(keys: &Keys) -> Option<String> {
        let named = keys.get("quant_method").and_then(Value::as_str).map(str::to_ascii_lowercase);
        named.or_else(|| keys.contains_key("quant_algo").then(|| "modelopt".into()))
    }

    fn parse(keys: &Keys, implied_method: Option<&str>) -> Result<Option<Self>, String> {
        let named = Self::method_of(keys);
        let Some(method) = named.as_deref().or(implied_method) else { return Ok(None) };
        let scheme = match method {
            "fp8" => fp8(keys),
            "modelopt" => modelopt(keys),
            "compressed-tensors" => compressed_tensors(keys),
            "awq" => awq(keys),
            "gptq" => gptq(keys),
            _ => return Ok(None),
        };
        scheme.map(Some).map_err(|cause| format!("the quantization `{method}` {cause}"))
    }

    fn new(method: Method) -> Self {
        Self { method, bits: Vec::new(), group_sizes: Vec::new(), block_rows: Vec::new() }
    }

    fn allow_bits(&mut self, bits: usize, supported: &[usize]) -> Result<(), String> {
        if !supported.contains(&bits) {
            return Err(format!("is not supported with {bits} bits; supported: {supported:?}"));
        }
        self.bits.push(bits);
        Ok(())
    }

    /// -1 stands for a whole row.
    fn allow_group_size(&mut self, size: Option<i64>) -> Result<(), String> {
        let Some(size) = size.filter(|&size| size != -1) else { return Ok(()) };
        match usize::try_from(size) {
            Ok(size @ 1..) if size.is_multiple_of(MIN_SPAN) => self.group_sizes.push(size),
            _ => return Err(format!("is not supported with groups of {size}; they must be a multiple of {MIN_SPAN}")),
        }
        Ok(())
    }

    fn allow_block(&mut self, block: Option<[u32; 2]>) -> Result<(), String> {
        let Some([rows, inputs]) = block else { return Ok(()) };
        if rows == 0 {
            return Err("is not supported with blocks of 0 rows".into());
        }
        self.block_rows.push(rows as usize);
        self.allow_group_size(Some(inputs.into()))
    }
}

fn unknown_method(keys: &Keys) -> String {
    let method = Scheme::method_of(keys).unwrap_or_default();
    format!("the quantization `{method}` is not supported; supported: {}", QUANT_METHODS.join(", "))
}

fn settings<T: serde::de::DeserializeOwned>(keys: &Keys) -> Result<T, String> {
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

fn fp8(keys: &Keys) -> Result<Scheme, String> {
    #[derive(Deserialize)]
    struct Settings {
        fmt: Option<String>,
        weight_block_size: Option<[u32; 2]>,
    }
    let Settings { fmt, weight_block_size } = settings(keys)?;
    check_choice("fmt", fmt.as_deref(), &["e4m3"])?;
    let mut scheme = Scheme::new(Method::Fp8);
    scheme.allow_block(weight_block_size)?;
    Ok(scheme)
}

fn modelopt(keys: &Keys) -> Result<Scheme, String> {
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
    let all: Settings = settings(keys.get("quantization").and_then(Value::as_object).unwrap_or(keys))?;
    let mut scheme = Scheme::new(Method::ModelOpt);
    // These are the sizes of NVFP4's groups and of FP8's blocks, which a config need not state.
    scheme.allow_group_size(Some(16))?;
    scheme.allow_block(Some([128, 128]))?;
    for layer in all.quantized_layers.iter().flat_map(BTreeMap::values).chain([&all]) {
        check_choice("quant_algo", layer.quant_algo.as_deref(), &ALGORITHMS)?;
        scheme.allow_group_size(layer.group_size.filter(|&size| size != 0))?;
    }
    Ok(scheme)
}

fn compressed_tensors(keys: &Keys) -> Result<Scheme, String> {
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
    for Group { format, weights } in config_groups.into_iter().flat_map(BTreeMap::into_values) {
        check_choice("format", format.as_deref(), &FORMATS)?;
        let Some(weights) = weights else { continue };
        scheme.allow_bits(weights.num_bits, &[4, 8])?;
        scheme.allow_group_size(weights.group_size)?;
        scheme.allow_block(weights.block_structure)?;
    }
    Ok(scheme)
}

fn awq(keys: &Keys) -> Result<Scheme, String> {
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

fn gptq(keys: &Keys) -> Result<Scheme, String> {
    const WIDTHS: [usize; 4] = [2, 3, 4, 8];
    #[derive(Deserialize)]
    struct Settings {
        bits: Option<usize>,
        group_size: Option<i64>,
        checkpoint_format: Option<String>,
        format: Option<String>,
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
