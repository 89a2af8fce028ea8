//! Serving a GGUF file: finding it, and taking its templates, stop tokens and sampling defaults from its header.

mod container;
mod tokenizers;
pub(crate) mod writer;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hilt_executor::model::ModelConfig;
use hilt_executor::{Executor, Limits, Sampling};
use hilt_serve::config::Settings;
use hilt_serve::{Backend, Registry};
use hilt_testkit::{FakeGenerator, Step, TestServer, settings};
use serde_json::json;
use tempfile::TempDir;

use self::writer::{CONTROL, GgufFile, NORMAL, USER_DEFINED, VOCAB_SIZE};
use crate::support::{CHAT, Folder, chat, last_prompt, tools, turn};

/// A backend that reads no weights, and records the path that it is handed.
#[derive(Clone)]
struct RecordingBackend {
    fake: FakeGenerator,
    path: Arc<Mutex<PathBuf>>,
}

impl Backend for RecordingBackend {
    fn name(&self) -> &str {
        "recording"
    }

    fn start(&self, path: &Path, _: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        *self.path.lock().unwrap() = path.into();
        Ok(Arc::new(self.fake.clone()))
    }
}

async fn start(model: &Path, args: &[&str]) -> Result<(TestServer, RecordingBackend), String> {
    let fake = FakeGenerator::new(Limits { max_seq_len: 2048, vocab_size: VOCAB_SIZE });
    let backend = RecordingBackend { fake, path: Arc::default() };
    let settings = settings(&[&[model.to_str().unwrap(), "--backend", "recording"], args].concat()).unwrap();
    let server = TestServer::start(&settings, &Registry::builtin().with_backend(backend.clone())).await;
    Ok((server.map_err(|error| format!("{error:#}"))?, backend))
}

async fn serve(file: &GgufFile, args: &[&str]) -> (TestServer, FakeGenerator) {
    let folder = TempDir::new().unwrap();
    let (server, backend) = start(&file.write(folder.path(), "model.gguf"), args).await.unwrap();
    (server, backend.fake)
}

async fn start_error(file: &GgufFile) -> String {
    let folder = TempDir::new().unwrap();
    start(&file.write(folder.path(), "model.gguf"), &[]).await.err().expect("the file is refused")
}

/// The path that the backend is handed for `model`, and the name that it is served by.
async fn located(model: &Path) -> Result<(PathBuf, String), String> {
    let (server, backend) = start(model, &[]).await?;
    let path = backend.path.lock().unwrap().clone();
    Ok((path, server.state().model_name.clone()))
}

async fn stop_tokens(file: &GgufFile, args: &[&str]) -> Vec<u32> {
    let (server, fake) = serve(file, args).await;
    server.ok(CHAT, &chat(json!({"max_tokens": 1}))).await;
    fake.requests().pop().unwrap().stop_tokens
}

#[tokio::test]
async fn a_split_file_is_served_on_the_cpu() {
    let folder = TempDir::new().unwrap();
    for (name, part) in GgufFile::llama("llama3", &[]).split("tiny", 2) {
        part.write(folder.path(), &name);
    }
    let server = TestServer::cpu(&folder.path().join("tiny-00002-of-00002.gguf"), &[]).await.unwrap();
    let reply = server.ok(CHAT, &chat(json!({"max_tokens": 3, "ignore_eos": true}))).await;
    assert_eq!(reply["usage"]["completion_tokens"], 3);
}

#[tokio::test]
async fn any_part_or_the_folder_names_the_model() {
    let folder = TempDir::new().unwrap();
    let file = GgufFile::llama("llama3", &[]);
    let parts = Vec::from_iter(file.split("tiny", 2).iter().map(|(name, part)| part.write(folder.path(), name)));
    GgufFile::default().write(folder.path(), "mmproj-F16.gguf");
    assert_eq!(located(&parts[1]).await, Ok((parts[0].clone(), "tiny-00002-of-00002.gguf".into())));
    let folder_name = folder.path().file_name().unwrap().to_str().unwrap();
    assert_eq!(located(folder.path()).await, Ok((parts[0].clone(), folder_name.into())));

    file.write(folder.path(), "other.gguf");
    let error = located(folder.path()).await.unwrap_err();
    assert!(error.contains("several GGUF models; give the path of one: other.gguf, tiny-00001-of"), "{error}");
    let error = located(&folder.path().join("absent.gguf")).await.unwrap_err();
    assert!(error.contains("there is no file"), "{error}");

    let with_safetensors = Folder::of("llama3");
    file.write(with_safetensors.path(), "model.gguf");
    assert_eq!(located(with_safetensors.path()).await.unwrap().0, with_safetensors.path());
}

#[tokio::test]
async fn nothing_beside_the_file_is_read() {
    let folder = TempDir::new().unwrap();
    for name in ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"] {
        std::fs::write(folder.path().join(name), "not JSON").unwrap();
    }
    std::fs::write(folder.path().join("chat_template.jinja"), "{% broken").unwrap();
    let path = GgufFile::llama("llama3", &[]).write(folder.path(), "model.gguf");
    located(&path).await.unwrap();
    located(folder.path()).await.unwrap();
}

#[tokio::test]
async fn named_templates_are_used_and_flags_override_them() {
    let file = GgufFile::llama("llama3", &[])
        .with("tokenizer.ggml.bos_token_id", 997_u32)
        .with("tokenizer.chat_template", "{{ bos_token }}default {{ messages[0].content }}")
        .with("tokenizer.chat_template.rag", "rag {{ messages[0].content }}")
        .with("tokenizer.chat_template.tool_use", "tools {{ tools | tojson }}{{ messages[0].content }}");
    let folder = hilt_testkit::tiny_model("llama3");
    let cases: [(&[&str], _, &str); 5] = [
        (&[], json!({}), "<|endoftext|>default Hi"),
        (&["--tool-parser", "hermes"], json!({"tools": tools()}), "tools [{"),
        (&["--chat-template", "rag"], json!({}), "rag Hi"),
        (&["--chat-template", "own {{ messages[0].content }}"], json!({}), "own Hi"),
        (&["--tokenizer", folder.to_str().unwrap()], json!({}), "<|im_start|>user\nHi"),
    ];
    for (args, fields, expected) in cases {
        let (server, fake) = serve(&file, args).await;
        fake.script([Step::Eos]);
        server.ok(CHAT, &chat(fields)).await;
        let prompt = last_prompt(&server, &fake).await;
        assert!(prompt.starts_with(expected), "{args:?}: {prompt}");
    }
}

#[tokio::test]
async fn stop_tokens_are_found_by_key_and_by_text() {
    let added = [("<a>", CONTROL), ("<b>", CONTROL), ("<|end|>", USER_DEFINED), ("</s>", NORMAL), ("<c>", CONTROL)];
    let file = GgufFile::llama("llama3", &added)
        .with("tokenizer.ggml.eot_token_id", 1000_u32)
        .with("tokenizer.ggml.eom_token_id", 1001_u32)
        .with("tokenizer.ggml.fim_pad_token_id", u32::MAX);
    assert_eq!(stop_tokens(&file, &[]).await, [997, 999, 1000, 1001, 1002]);
}

#[tokio::test]
async fn gpt_oss_speaks_harmony_and_does_not_stop_at_the_end_of_a_message() {
    let file = GgufFile::llama("parrot", &[])
        .with("general.architecture", "gpt-oss")
        .with("tokenizer.ggml.pre", "gpt-4o")
        .with("tokenizer.ggml.eot_token_id", 637_u32);
    // These are `<|endoftext|>`, `<|return|>` and `<|call|>`. `<|end|>` is 637.
    assert_eq!(stop_tokens(&file, &[]).await, [632, 633, 639]);
    assert_eq!(stop_tokens(&file, &["--chat-template", "{{ messages[0].content }}"]).await, [632, 633, 639]);

    let (server, fake) = serve(&file, &[]).await;
    let reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hello";
    fake.script([Step::Emit(server.encode(reply).await), Step::Eos]);
    assert_eq!(
        turn(&server, &chat(json!({}))).await,
        json!({"reasoning": "Hm.", "content": "Hello", "finish": "stop"})
    );
}

#[tokio::test]
async fn sampling_defaults_come_from_the_header() {
    let file = GgufFile::llama("llama3", &[])
        .with("general.sampling.temp", 0.6_f32)
        .with("general.sampling.top_p", 0.95_f32)
        .with("general.sampling.top_k", 20_i32)
        .with("general.sampling.min_p", 0.25_f32)
        .with("general.sampling.penalty_repeat", 1.5_f32);
    let used = async |args: &[&str]| {
        let (server, fake) = serve(&file, args).await;
        server.ok(CHAT, &chat(json!({"max_tokens": 1}))).await;
        let Sampling { temperature, top_p, top_k, min_p, repetition_penalty, .. } =
            fake.requests().pop().unwrap().sampling;
        (temperature, top_p, top_k, min_p, repetition_penalty)
    };
    assert_eq!(used(&[]).await, (0.6, 0.95, 20, 0.25, 1.5));
    assert_eq!(used(&["--generation-config", "trtllm"]).await, (1.0, 1.0, 0, 0.0, 1.0));

    let error = start_error(&file.clone().with("general.sampling.top_p", 7_f32)).await;
    assert!(error.contains("model.gguf: ") && error.contains("--generation-config trtllm"), "{error}");
}

/// DeepSeek's Qwen3 models have an `attn_factor`, which `transformers` ignores and the converter copies.
#[test]
fn yarns_attn_factor_changes_nothing() {
    let folder = TempDir::new().unwrap();
    let read = |file: &GgufFile| ModelConfig::read(&file.write(folder.path(), "model.gguf")).unwrap();
    let plain = GgufFile::llama("llama3", &[]);
    let yarn = plain.clone().with("llama.rope.scaling.type", "yarn").with("llama.rope.scaling.factor", 4_f32);
    assert_ne!(read(&yarn), read(&plain));
    assert_eq!(read(&yarn.clone().with("llama.rope.scaling.yarn_attn_factor", 0.88_f32)), read(&yarn));
}
