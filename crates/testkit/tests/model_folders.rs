//! The ways that real model folders are laid out, and the ways that they break.

use hilt_executor::kernels::Dtype;
use hilt_testkit::TestServer;
use serde_json::json;

use crate::command_line::{launch, serve};
use crate::support::{
    CHAT, COMPLETIONS, Folder, Tensor, chat, completion, errors, largest, last_prompt, prompt_logprobs,
};

const SHARD: &str = "model-00002-of-00002.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A name, and a change to a copy of the tiny model.
type Case<'a> = (&'a str, &'a dyn Fn(&Folder));

fn move_rope_keys(folder: &Folder, nest: bool) {
    folder.edit("config.json", |config| {
        let mut rope = config["rope_scaling"].take();
        rope["rope_theta"] = config["rope_theta"].take();
        config["rope_parameters"] = if nest { json!({"full_attention": rope}) } else { rope };
    });
}

#[tokio::test]
async fn every_layout_gives_the_same_model() {
    let convert = |folder: &Folder, dtype| folder.edit_weights(|all| all.values_mut().for_each(|t| t.convert(dtype)));
    let layouts: [Case; 14] = [
        ("one file", &|folder| folder.edit_weights(|_| {})),
        ("f16", &|folder| convert(folder, Dtype::F16)),
        ("f32", &|folder| convert(folder, Dtype::F32)),
        ("types that differ within a fused layer", &|folder| {
            folder
                .edit_weights(|all| all.get_mut("model.layers.1.self_attn.k_proj.weight").unwrap().convert(Dtype::F32))
        }),
        ("stray weights", &|folder| folder.write("consolidated.safetensors", "junk")),
        ("a stale index", &|folder| {
            let index = std::fs::read(folder.file(INDEX)).unwrap();
            folder.edit_weights(|_| {});
            folder.write(INDEX, index);
        }),
        ("an index that omits a tensor and misplaces another", &|folder| {
            folder.edit(INDEX, |index| {
                let weight_map = index["weight_map"].as_object_mut().unwrap();
                weight_map.remove("lm_head.weight").unwrap();
                *weight_map.values_mut().find(|shard| *shard != SHARD).unwrap() = SHARD.into();
            })
        }),
        ("weights that the config names", &|folder| {
            folder.set("config.json", json!({"transformers_weights": INDEX}));
            folder.write("model.safetensors", "junk");
        }),
        ("names without the model's prefix", &|folder| {
            let rename = |(name, tensor): (String, Tensor)| (name.trim_start_matches("model.").into(), tensor);
            folder.edit_weights(|all| *all = std::mem::take(all).into_iter().map(rename).collect())
        }),
        ("a head of its own that is said to be tied", &|folder| {
            folder.set("config.json", json!({"tie_word_embeddings": true}))
        }),
        ("numbers as Python and people write them", &|folder| {
            let config = std::fs::read_to_string(folder.file("config.json")).unwrap();
            let keys = r#", "vocab_size": 1e3, "hidden_size": 64.0, "num_hidden_layers": "3", "rms_norm_eps": "1e-5",
                "hidden_act": "SiLU", "eos_token_id": 999.0, "time_step_limit": [NaN, Infinity]}"#;
            folder.write("config.json", config.trim_end().strip_suffix('}').unwrap().to_owned() + keys);
        }),
        ("rope_parameters", &|folder| move_rope_keys(folder, false)),
        ("rope_parameters by layer type", &|folder| move_rope_keys(folder, true)),
        ("only what is needed", &|folder| {
            ["generation_config.json", "tokenizer_config.json"].iter().for_each(|name| folder.remove(name))
        }),
    ];
    for (name, change) in layouts {
        let folder = Folder::of("llama3");
        change(&folder);
        let error = largest(&errors(&folder.serve(&["--kv-cache-dtype", "f32"]).await, "llama3").await);
        assert!(error < 0.001, "{name}: {error}");
    }
}

#[tokio::test]
async fn a_folder_may_have_any_name_be_all_links_and_have_been_edited_on_windows() {
    let (folder, outer) = (Folder::of("llama3"), tempfile::tempdir().unwrap());
    let links = outer.path().join("liens");
    std::fs::create_dir(&links).unwrap();
    for file in std::fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().path()) {
        if let Ok(text) = std::fs::read_to_string(&file) {
            std::fs::write(&file, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        }
        std::os::unix::fs::symlink(&file, links.join(file.file_name().unwrap())).unwrap();
    }
    let named = outer.path().join("Mes modèles (copie) #1");
    std::os::unix::fs::symlink("liens", &named).unwrap();

    let server = TestServer::cpu(&named.join(""), &["--kv-cache-dtype", "f32"]).await.unwrap();
    assert!(largest(&errors(&server, "llama3").await) < 0.001);
    assert_eq!(server.ok(CHAT, &chat(json!({"max_tokens": 1}))).await["model"], "Mes modèles (copie) #1");
    assert_eq!(server.get("/v2/models/Mes modèles (copie) %231/ready").await.0, 200);
}

#[tokio::test]
async fn a_tied_table_may_be_stored_under_either_name_or_both() {
    const EMBEDDINGS: &str = "model.embed_tokens.weight";
    const HEAD: &str = "lm_head.weight";
    let mut scores = Vec::new();
    for (tied, names) in
        [(false, &[EMBEDDINGS, HEAD][..]), (true, &[EMBEDDINGS, HEAD]), (true, &[EMBEDDINGS]), (true, &[HEAD])]
    {
        let folder = Folder::of("llama3");
        folder.set("config.json", json!({"tie_word_embeddings": tied}));
        folder.edit_weights(|tensors| {
            tensors.remove(HEAD).unwrap();
            let table = tensors.remove(EMBEDDINGS).unwrap();
            tensors.extend(names.iter().map(|&name| (name.into(), table.clone())));
        });
        scores.push(prompt_logprobs(&folder.serve(&[]).await, &json!("Tied, or not")).await);
    }
    assert!(scores.iter().all(|each| *each == scores[0]), "{scores:?}");
}

#[test]
fn tensors_that_the_config_has_no_place_for_get_a_warning() {
    let folder = Folder::of("llama3");
    let log = || launch(&mut serve(&[folder.arg(), "--backend", "cpu"])).unwrap().log();
    assert!(!log().contains("no place for"));
    folder.set("config.json", json!({"num_hidden_layers": 2}));
    assert!(log().contains("no place for 9 of the stored tensors, such as `model.layers.2."));
}

#[tokio::test]
async fn a_broken_folder_stops_start_up_with_the_file_and_the_cause() {
    let config = |folder: &Folder, keys| folder.set("config.json", keys);
    let cut = |folder: &Folder, len| folder.write(SHARD, &std::fs::read(folder.file(SHARD)).unwrap()[..len]);
    let norm = "model.norm.weight";
    let cases: [(&str, Case); 23] = [
        ("config.json", ("No such file", &|f| f.remove("config.json"))),
        ("config.json", ("EOF while parsing", &|f| f.write("config.json", "{"))),
        (
            "config.json",
            ("`mamba` is not supported; supported: llama, mistral, qwen2, qwen3, qwen3_moe, gpt_oss", &|f| {
                config(f, json!({"model_type": "mamba"}))
            }),
        ),
        ("config.json", ("trailing characters", &|f| f.write("config.json", r#"{"model_type": "llama"}}"#))),
        ("config.json", ("UTF-16", &|f| f.write("config.json", b"\xff\xfe{\0}\0"))),
        ("config.json", ("outside the model's", &|f| config(f, json!({"transformers_weights": "../x.safetensors"})))),
        ("config.json", ("hidden_size", &|f| config(f, json!({"hidden_size": 0})))),
        ("config.json", ("not a multiple", &|f| config(f, json!({"num_key_value_heads": 3})))),
        ("config.json", ("`warp` is not supported", &|f| config(f, json!({"rope_scaling": {"type": "warp"}})))),
        (
            "config.json",
            ("`awq` is not supported", &|f| config(f, json!({"quantization_config": {"quant_method": "awq"}}))),
        ),
        (
            ".safetensors",
            ("config.json implies [4000000000, 64]", &|f| config(f, json!({"vocab_size": 4_000_000_000_u32}))),
        ),
        (INDEX, ("`model.layers.3.", &|f| config(f, json!({"num_hidden_layers": 4000})))),
        (INDEX, ("outside the model's folder", &|f| f.edit(INDEX, |index| index["weight_map"][norm] = "../x".into()))),
        (SHARD, ("No such file", &|f| f.remove(SHARD))),
        (SHARD, ("cut short", &|f| cut(f, 50_000))),
        (SHARD, ("cut short", &|f| cut(f, 0))),
        (SHARD, ("git lfs pull", &|f| f.write(SHARD, "version https://git-lfs.github.com/spec/v1\n"))),
        ("model.safetensors", ("`model.norm.weight` is missing", &|f| f.edit_weights(|all| _ = all.remove(norm)))),
        (
            "model.safetensors",
            ("type I16", &|f| f.edit_weights(|all| all.get_mut(norm).unwrap().dtype = safetensors::Dtype::I16)),
        ),
        ("tokenizer.json", ("No such file", &|f| f.remove("tokenizer.json"))),
        ("tokenizer.json", ("expected value", &|f| f.write("tokenizer.json", "<html>"))),
        (
            "generation_config.json",
            ("eos_token_id", &|f| f.set("generation_config.json", json!({"eos_token_id": "x"}))),
        ),
        ("chat_template.jinja", ("syntax error", &|f| f.write("chat_template.jinja", "{% if %}"))),
    ];
    for (file, (cause, change)) in cases {
        let folder = Folder::of("llama3");
        change(&folder);
        let error = format!("{:#}", TestServer::cpu(folder.path(), &[]).await.err().expect(cause));
        assert!(error.contains(&format!("{file}: ")) && error.contains(cause), "{file}, {cause}: {error}");
    }
}

#[tokio::test]
async fn a_tensor_that_two_shards_have_comes_from_the_one_that_the_index_names() {
    let zeroed = Folder::of("llama3");
    zeroed.edit_weights(|all| all.get_mut("model.norm.weight").unwrap().data.fill(0));
    // One name sorts before the true shards, and one after.
    for name in ["a.safetensors", "z.safetensors"] {
        let folder = Folder::of("llama3");
        folder.write(name, std::fs::read(zeroed.file("model.safetensors")).unwrap());
        folder.edit(INDEX, |index| index["weight_map"]["lm_head.weight"] = name.into());
        assert!(largest(&errors(&folder.serve(&["--kv-cache-dtype", "f32"]).await, "llama3").await) < 0.001, "{name}");
    }
}

#[tokio::test]
async fn eos_is_the_union_of_three_files_and_ignore_eos_disables_all() {
    let folder = Folder::of("llama3");
    folder.set("generation_config.json", json!({"eos_token_id": [5, 6, -1]}));
    folder.set("config.json", json!({"eos_token_id": 7}));
    folder.set("tokenizer_config.json", json!({"eos_token": {"content": "<|endoftext|>", "special": true}}));
    let (server, fake) = TestServer::fake(&[folder.arg()]).await;
    for (ignore_eos, expected) in [(false, vec![5, 6, 7, 997]), (true, vec![])] {
        server.ok(CHAT, &chat(json!({"ignore_eos": ignore_eos, "max_tokens": 1}))).await;
        assert_eq!(fake.requests().pop().unwrap().stop_tokens, expected);
    }
}

#[tokio::test]
async fn the_template_file_comes_first_and_may_call_python_methods() {
    let folder = Folder::of("llama3");
    folder.set("tokenizer_config.json", json!({"bos_token": {"content": "<|im_start|>"}}));
    let template = "{{ bos_token }}{% generation %}{{ messages[0].content.strip().split(' ')[-1].upper() }}\
                    {% endgeneration %}{% if messages[0].role.startswith('us') %}{{ eos_token }}{% endif %}";
    folder.write("chat_template.jinja", template);
    let (server, fake) = TestServer::fake(&[folder.arg()]).await;
    server.ok(CHAT, &json!({"messages": [{"role": "user", "content": " a b "}], "max_tokens": 1})).await;
    assert_eq!(last_prompt(&server, &fake).await, "<|im_start|>B<|im_end|>");
}

#[tokio::test]
async fn a_base_model_serves_completions_and_says_why_not_chat() {
    let folder = Folder::of("llama3");
    folder.set("tokenizer_config.json", json!({"chat_template": null}));
    let (server, _) = TestServer::fake(&[folder.arg()]).await;
    server.ok(COMPLETIONS, &completion(json!({"max_tokens": 1}))).await;
    assert_eq!(server.get("/health_generate").await.0, 200);
    let (status, reply) = server.post(CHAT, &chat(json!({}))).await;
    assert!(status == 400 && reply.to_string().contains("no chat template"), "{reply}");
}

#[tokio::test]
async fn there_is_exactly_one_bos_on_every_api() {
    let (folder, bos) = (Folder::of("llama3"), "<|endoftext|>");
    let pieces = json!([{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let processor = json!({
        "type": "TemplateProcessing", "single": pieces, "pair": pieces,
        "special_tokens": {bos: {"id": bos, "ids": [997], "tokens": [bos]}},
    });
    folder.set("tokenizer.json", json!({"post_processor": processor}));
    folder.set(
        "tokenizer_config.json",
        json!({"bos_token": bos, "chat_template": "{{ bos_token + messages[0].content }}"}),
    );
    let (server, fake) = TestServer::fake(&[folder.arg()]).await;
    for (path, mut body) in [
        (CHAT, chat(json!({}))),
        (CHAT, chat(json!({"add_special_tokens": true}))),
        (COMPLETIONS, completion(json!({}))),
        (COMPLETIONS, json!({"prompt": "<|endoftext|>Hi"})),
    ] {
        body["max_tokens"] = 1.into();
        server.ok(path, &body).await;
        assert_eq!(last_prompt(&server, &fake).await, "<|endoftext|>Hi", "{body}");
    }
}
