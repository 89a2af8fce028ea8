//! Quantized checkpoints that Hilt cannot compute, or that contradict themselves.

use std::path::Path;

use hilt_executor::gguf::Gguf;
use hilt_executor::model::ModelConfig;
use hilt_executor::{Engine, EngineConfig};
use hilt_testkit::tiny_model;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::outside_device::{OutsideDevice, cpu};
use crate::support::{Folder, Tensor, with};

const DOWN: &str = "model.layers.0.mlp.down_proj";

fn fixture(name: &str) -> Folder {
    Folder::of(&format!("quantized/{name}"))
}

fn set_quantization(folder: &Folder, keys: Value) {
    folder
        .edit("config.json", |config| config["quantization_config"] = with(config["quantization_config"].take(), keys));
}

fn start(model: &Path) -> Result<(), String> {
    let engine = Engine::start(cpu(), model, &EngineConfig::default());
    engine.map(drop).map_err(|error| error.to_string())
}

#[test]
fn an_unsupported_scheme_is_refused_from_the_config_alone() {
    let weights = |weights: Value| json!({"config_groups": {"group_0": {"weights": weights}}});
    for (name, keys, cause) in [
        ("awq", json!({"quant_method": "bitsandbytes"}), "`bitsandbytes` is not supported; supported: none"),
        ("awq", json!({"version": "GEMV"}), "`awq` is not supported with the version `GEMV`"),
        ("awq", json!({"bits": 3}), "with 3 bits"),
        ("awq", json!({"group_size": 24}), "with groups of 24"),
        ("awq", json!({"group_size": 0}), "with groups of 0"),
        ("awq", json!({"bits": "four"}), "has a broken config: bits"),
        ("gptq", json!({"checkpoint_format": "marlin"}), "checkpoint_format `marlin`"),
        ("gptq", json!({"is_marlin_format": true}), "checkpoint_format `marlin`"),
        ("gptq", json!({"pack_dtype": "int16"}), "pack_dtype `int16`"),
        ("gptq", json!({"dynamic": {"+:.*mlp.*": {"bits": 7}}}), "with 7 bits"),
        ("fp8_block", json!({"fmt": "e5m2"}), "fmt `e5m2`"),
        ("fp8_block", json!({"weight_block_size": [0, 128]}), "blocks of 0 rows"),
        ("modelopt_nvfp4", json!({"quant_algo": "W4A8_AWQ"}), "quant_algo `W4A8_AWQ`"),
        ("modelopt_nvfp4", json!({"quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}), "quant_algo `MXFP8`"),
        ("ct_w4a16", json!({"format": "marlin-24"}), "format `marlin-24`"),
        ("ct_w4a16", json!({"sparsity_config": {"format": "sparse-24-bitmask"}}), "`sparse-24-bitmask`"),
        ("ct_w4a16", json!({"transform_config": {"config_groups": {}}}), "transform_config"),
        ("ct_w4a16", weights(json!({"num_bits": 5})), "with 5 bits"),
    ] {
        let folder = fixture(name);
        folder.remove("model.safetensors");
        set_quantization(&folder, keys);
        let error = ModelConfig::read(folder.path()).expect_err(cause).to_string();
        assert!(error.contains("config.json: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn older_tools_keep_their_config_in_a_file_of_its_own() {
    for (name, file, keys) in [
        ("awq", "quant_config.json", json!({"w_bit": 4, "q_group_size": 128, "version": "GEMM", "zero_point": true})),
        ("gptq", "quantize_config.json", json!({"bits": 4, "group_size": 128, "desc_act": false})),
    ] {
        let folder = fixture(name);
        folder.set("config.json", json!({"quantization_config": null}));
        let error = start(folder.path()).unwrap_err();
        assert!(
            error.contains(".qweight` shows quantized weights, but config.json has no quantization_config"),
            "{error}"
        );
        folder.write(file, keys.to_string());
        start(folder.path()).unwrap();
    }
}

#[test]
fn older_spellings_of_a_config_are_read() {
    let folder = fixture("ct_w8a8");
    folder.edit("config.json", |config| config["compression_config"] = config["quantization_config"].take());
    start(folder.path()).unwrap();
    for keys in [json!({"quant_method": "modelopt_fp4"}), json!({"quantization": {"quant_algo": "NVFP4"}})] {
        let folder = fixture("modelopt_nvfp4");
        folder.remove("hf_quant_config.json");
        folder.set("config.json", json!({"quantization_config": keys}));
        start(folder.path()).unwrap();
    }
}

#[test]
fn a_stale_config_beside_plain_weights_is_ignored() {
    let folder = Folder::of("qwen3");
    folder.write("quantize_config.json", r#"{"bits": 4}"#);
    folder.write("quant_config.json", "not even JSON");
    Engine::start(OutsideDevice::new(|| {}), folder.path(), &EngineConfig::default()).unwrap();
}

#[test]
fn gpt_oss_takes_only_its_own_quantization() {
    let folder = Folder::of("gpt_oss");
    set_quantization(&folder, json!({"quant_method": "modelopt"}));
    let error = ModelConfig::read(folder.path()).unwrap_err().to_string();
    assert!(error.contains("`modelopt` is not supported for gpt_oss"), "{error}");
}

#[test]
fn codes_that_were_widened_without_their_scales_are_refused() {
    let folder = fixture("fp8_tensor");
    folder.edit_weights(|tensors| {
        let weight = tensors.get_mut(&format!("{DOWN}.weight")).unwrap();
        weight.dtype = Dtype::BF16;
        weight.data = vec![0; 2 * weight.data.len()];
    });
    let error = start(folder.path()).unwrap_err();
    assert!(error.contains("down_proj.weight_scale` is a scale for weights that are not quantized"), "{error}");
}

#[test]
fn a_tensor_at_odds_with_the_rest_is_named() {
    type Change = fn(&mut Tensor);
    let cases: [(&str, &str, Change, &str); 11] = [
        ("awq", "qweight", |tensor| tensor.shape.reverse(), "has the shape [16, 256]"),
        ("awq", "scales", |tensor| tensor.shape = vec![4, 64], "has the shape [4, 64], which does not fit"),
        ("awq", "qzeros", |tensor| tensor.dtype = Dtype::F32, "has the type F32; supported: I32"),
        ("gptq", "g_idx", |tensor| tensor.data[0] = 1, "does not put the columns in groups of 128"),
        ("gptq", "g_idx", |tensor| tensor.data[..4].fill(0xff), "does not put the columns in groups of 128"),
        ("gptq", "scales", |tensor| tensor.data[..2].fill(0xff), "has a scale that is not finite"),
        ("fp8_tensor", "weight", |tensor| tensor.data[100] = 0xff, "has NaN in row 1"),
        (
            "fp8_tensor",
            "weight",
            |tensor| tensor.dtype = Dtype::F8_E5M2,
            "has the type F8_E5M2, which fp8 does not use",
        ),
        ("ct_fp8_channel", "weight_scale", |tensor| tensor.shape = vec![16, 2], "has the shape [16, 2]"),
        ("ct_nvfp4", "weight_global_scale", |tensor| tensor.data.fill(0), "must be positive"),
        ("ct_mixed", "weight_packed", |tensor| tensor.shape = vec![48, 16], "has the shape [48, 16]"),
    ];
    for (name, tensor, change, cause) in cases {
        let folder = fixture(name);
        let tensor = format!("{DOWN}.{tensor}");
        folder.edit_weights(|tensors| change(tensors.get_mut(&tensor).unwrap()));
        let error = start(folder.path()).expect_err(cause);
        assert!(error.contains(&format!("model.safetensors: `{tensor}` {cause}")), "{error}");
    }
}

#[test]
fn no_missing_or_empty_tensor_causes_a_panic() {
    for name in ["awq", "gptq_desc_act", "ct_w4a16_asymmetric", "ct_w8a8", "ct_nvfp4", "modelopt_nvfp4", "fp8_tensor"] {
        let mut tensors = Vec::new();
        fixture(name).edit_weights(|all| tensors.extend(all.keys().filter(|key| key.starts_with(DOWN)).cloned()));
        // These two are never read.
        tensors.retain(|tensor| !tensor.contains(".input_") && !tensor.ends_with(".weight_shape"));
        for tensor in tensors {
            for shape in [vec![0], vec![0, 0], vec![64, 0], vec![0, 64]] {
                let folder = fixture(name);
                folder.edit_weights(|all| {
                    let emptied = all.get_mut(&tensor).unwrap();
                    emptied.shape = shape;
                    emptied.data.clear();
                });
                let error = start(folder.path()).expect_err(&tensor);
                assert!(error.contains(&tensor), "{name}: {error}");
            }
            let folder = fixture(name);
            folder.edit_weights(|all| drop(all.remove(&tensor)));
            let error = start(folder.path()).expect_err(&tensor);
            assert!(error.contains(DOWN) && error.contains("missing"), "{name} without {tensor}: {error}");
        }
    }
}

/// A copy of a GGUF file in which the bytes after the first `marker` have been changed.
pub(crate) fn changed_gguf(name: &str, marker: &str, change: impl FnOnce(&mut [u8])) -> Result<(), String> {
    let mut bytes = std::fs::read(tiny_model(&format!("quantized/{name}/model.gguf"))).unwrap();
    let start_of_marker = bytes.windows(marker.len()).position(|window| window == marker.as_bytes()).unwrap();
    change(&mut bytes[start_of_marker + marker.len()..]);
    let file = tempfile::NamedTempFile::with_suffix(".gguf").unwrap();
    std::fs::write(&file, bytes).unwrap();
    start(file.path())
}

#[test]
fn a_gguf_file_that_hilt_cannot_compute_is_refused_with_the_cause() {
    // A key is followed by its type and its value. A matrix's name is followed by its rank, two sizes and its type.
    type Change = fn(&mut [u8]);
    let cases: [(&str, &str, Change, &str); 8] = [
        ("gguf_llama", "general.architecture", |rest| rest[12] = b'L', "`Llama` is not supported; supported: llama, "),
        ("gguf_llama", "token_embd.weight", |rest| rest[20] = 19, "`token_embd.weight` has the type IQ1_S; supported"),
        ("gguf_llama", "llama.block_coun", |rest| rest[0] = b'x', "llama.block_count is missing"),
        ("gguf_llama", "llama.rope.dimension_count", |rest| rest[4] = 8, "llama.rope.dimension_count is 8"),
        ("gguf_llama", "llama.feed_forward_length", |rest| rest[4] += 1, "`blk.0.ffn_gate.weight` has the shape"),
        ("gguf_qwen3", "blk.0.attn_k_nor", |rest| rest[0] = b'x', "`blk.0.attn_k_norx.weight` is not supported"),
        ("gguf_qwen3", "blk.0.attn_k_norm.", |rest| rest[0] = b'x', "`blk.0.attn_k_norm.xeight` is not supported"),
        ("gguf_smollm3", "smollm3.block_count", |rest| rest[4] = 3, "has no place for 9 of the stored tensors"),
    ];
    for (name, marker, change, cause) in cases {
        let error = changed_gguf(name, marker, change).expect_err(cause);
        assert!(error.contains(".gguf: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_gguf_scale_that_is_not_finite_is_refused_by_name() {
    let model = tiny_model("quantized/gguf_llama/model.gguf");
    for (name, tensor) in
        Gguf::open(&model).unwrap().tensors.iter().filter(|(_, tensor)| tensor.ggml_type.block_values > 1)
    {
        let mut bytes = std::fs::read(&model).unwrap();
        let end = tensor.start as usize + tensor.len;
        bytes[end - tensor.ggml_type.block_bytes..end].fill(0xff);
        let file = tempfile::NamedTempFile::with_suffix(".gguf").unwrap();
        std::fs::write(&file, bytes).unwrap();
        let error = start(file.path()).expect_err(name);
        assert!(error.contains(&format!("`{name}` has a scale that is not finite")), "{error}");
    }
}
