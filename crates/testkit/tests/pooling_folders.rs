//! The folders of embedding models and rerankers, as people save them and as they spoil them.

use hilt_executor::kernels::Dtype;
use hilt_testkit::TestServer;
use serde_json::{Value, json};

use crate::pooling_models::{EXACT, cases, distance, length, serve_pooling, vectors, worst_error};
use crate::support::{COMPLETIONS, EMBEDDINGS, Folder, SCORE, completion, files_in, llama, numbers};

fn copy_of(model: &str) -> Folder {
    Folder::of(&format!("pooling/{model}"))
}

async fn assert_matches(folder: &Folder, args: &[&str]) {
    let error = worst_error(&folder.serve(&[&EXACT, args].concat()).await, folder.path()).await;
    assert!(error < 1e-4, "{error}");
}

async fn refusal(folder: &Folder, args: &[&str]) -> String {
    format!("{:#}", TestServer::cpu(folder.path(), args).await.err().expect("it is refused"))
}

async fn embedding(server: &TestServer, text: &str) -> Vec<f64> {
    vectors(&server.ok(EMBEDDINGS, &json!({"input": text})).await).remove(0)
}

#[tokio::test]
async fn files_that_were_saved_on_windows_mean_the_same() {
    for model in ["bert_dense", "bert_prompts", "qwen3_reranker"] {
        let folder = copy_of(model);
        for (name, bytes) in files_in(folder.path()) {
            if !name.ends_with(".safetensors") && name != "expected.json" {
                folder.write(&name, format!("\u{feff}{}", String::from_utf8(bytes).unwrap().replace('\n', "\r\n")));
            }
        }
        assert_matches(&folder, &[]).await;
    }
}

#[tokio::test]
async fn tensors_may_have_the_backbones_prefix_and_tensorflows_names() {
    let folder = copy_of("bert_mean");
    folder.edit_weights(|tensors| {
        let rename = |name: String| name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
        *tensors = std::mem::take(tensors).into_iter().map(|(name, t)| (format!("bert.{}", rename(name)), t)).collect();
    });
    assert_matches(&folder, &[]).await;
}

#[tokio::test]
async fn weights_may_be_in_half_precision() {
    let folder = copy_of("bert_mean");
    folder.edit_weights(|tensors| {
        for tensor in tensors.values_mut().filter(|tensor| tensor.dtype == safetensors::Dtype::F32) {
            tensor.data = Dtype::F16.encode(&Dtype::F32.decode(&tensor.data));
            tensor.dtype = safetensors::Dtype::F16;
        }
    });
    let error = worst_error(&folder.serve(&[]).await, folder.path()).await;
    assert!(error < 0.01, "{error}");
}

#[tokio::test]
async fn a_plain_encoder_gives_the_mean_with_its_own_length() {
    let folder = copy_of("bert_mean");
    folder.remove("modules.json");
    let case = &cases(folder.path(), "texts")[0];
    let mean = embedding(&folder.serve(&EXACT).await, case["text"].as_str().unwrap()).await;
    let unit = Vec::from_iter(mean.iter().map(|x| x / length(&mean)));
    assert!(length(&mean) > 2.0 && distance(&unit, &numbers(&case["embedding"])) < 1e-4);
}

#[tokio::test]
async fn the_first_release_of_qwen3_reranker_gets_its_prompt_from_hilt() {
    let folder = copy_of("qwen3_reranker");
    folder.remove("modules.json");
    folder.write(
        "chat_template.jinja",
        "{% for message in messages if message.role == 'user' %}{{ message.content }}{% endfor %}",
    );
    assert_matches(&folder, &["--task", "rerank"]).await;
    let server = folder.serve(&["--task", "rerank"]).await;
    let score = async |instruction| {
        server.ok(SCORE, &json!({"text_1": "a", "text_2": "b", "instruction": instruction})).await["data"].take()
    };
    assert_eq!(
        score("").await,
        score("Given a web search query, retrieve relevant passages that answer the query").await
    );
    // Nothing in its files says that it reranks.
    folder.serve(&[]).await.ok(COMPLETIONS, &completion(json!({"max_tokens": 1}))).await;
}

#[tokio::test]
async fn any_plain_decoder_embeds_when_it_is_told_to() {
    let server = llama(&["--task", "embed"]).await;
    assert_ne!(embedding(&server, "one river").await, embedding(&server, "two river").await);
    assert_eq!(server.post(COMPLETIONS, &completion(json!({}))).await.0, 404);
}

#[tokio::test]
async fn truncate_dim_cuts_the_vector_last() {
    let folder = copy_of("bert_mean");
    folder.write("config_sentence_transformers.json", r#"{"truncate_dim": 5}"#);
    let whole = embedding(&serve_pooling("bert_mean", &[]).await, "the river").await;
    assert_eq!(embedding(&folder.serve(&[]).await, "the river").await, whole[..5]);
}

#[tokio::test]
async fn the_limit_is_the_least_of_what_the_files_the_positions_and_the_flag_allow() {
    let limit = async |folder: &Folder, args: &[&str]| {
        let server = folder.serve(args).await;
        let limit = server.get("/v1/models").await.1["data"][0]["max_model_len"].as_u64().unwrap();
        server.ok(EMBEDDINGS, &json!({"input": vec![7; limit as usize]})).await;
        limit
    };
    let folder = copy_of("xlm_roberta");
    assert_eq!(limit(&folder, &["--max-seq-len", "20"]).await, 20);
    // RoBERTa's first two positions are not used.
    folder.write("sentence_bert_config.json", r#"{"max_seq_length": 9999}"#);
    let positions = crate::support::read_json(&folder.file("config.json"))["max_position_embeddings"].as_u64().unwrap();
    assert_eq!(limit(&folder, &["--max-seq-len", "9999", "--max-num-tokens", "16"]).await, positions - 2);
}

#[tokio::test]
async fn what_cannot_be_honoured_is_refused_by_name() {
    let module =
        |path: &str, class: &str| json!({"path": path, "type": format!("sentence_transformers.models.{class}")});
    let modules = |list: &[Value]| Value::from([&[module("", "Transformer")], list].concat());
    for (model, file, change, cause) in [
        ("bert_mean", "config.json", json!({"hidden_act": "relu"}), "the hidden_act `relu` is not supported"),
        ("bert_mean", "config.json", json!({"position_embedding_type": "relative_key"}), "`relative_key` is not"),
        ("bert_mean", "config.json", json!({"num_attention_heads": 7}), "must be a multiple of 8"),
        ("bert_mean", "config.json", json!({"num_hidden_layers": 4_000_000_000_u32}), "at most 1024"),
        ("bert_mean", "config.json", json!({"num_hidden_layers": 9}), "encoder.layer."),
        ("bert_mean", "config.json", json!({"vocab_size": 4_000_000_000_u32}), "word_embeddings"),
        ("bert_mean", "config.json", json!({"model_type": "mpnet"}), "mpnet"),
        ("bert_mean", "modules.json", modules(&[module("1_Pooling", "LSTM")]), "LSTM` is not supported"),
        ("bert_mean", "modules.json", modules(&[module("../x", "Pooling")]), "leads out of the model's folder"),
        ("bert_mean", "modules.json", modules(&[module("gone", "Pooling")]), "gone/config.json"),
        ("bert_mean", "modules.json", modules(&[module("2", "Normalize")]), "a Pooling module must follow"),
        ("bert_mean", "1_Pooling/config.json", json!({"pooling_mode": "median"}), "median"),
        ("bert_dense", "2_Dense/config.json", json!({"in_features": 3}), "its in_features is 3"),
        ("bert_dense", "2_Dense/config.json", json!({"activation_function": "torch.nn.Mish"}), "Mish"),
        ("bert_prompts", "config_sentence_transformers.json", json!({"default_prompt_name": "x"}), "`x` is not among"),
        ("bert_prompts", "config_sentence_transformers.json", json!({"model_type": "SparseEncoder"}), "SparseEncoder"),
        ("modernbert", "config.json", json!({"layer_types": []}), "layer_types must have one entry"),
        ("qwen3_embedding", "config.json", json!({"is_causal": false}), "asks for bidirectional attention"),
    ] {
        let folder = copy_of(model);
        if change.is_object() {
            folder.set(file, change)
        } else {
            folder.write(file, change.to_string())
        }
        let error = refusal(&folder, &[]).await;
        assert!(error.contains(cause), "{model}: no `{cause}` in: {error}");
    }
    let error = refusal(&copy_of("bert_mean"), &["--task", "rerank"]).await;
    assert!(error.contains("this is an embedding model"), "{error}");
}

#[tokio::test]
async fn weights_that_give_no_numbers_fail_the_request_and_not_the_server() {
    let folder = copy_of("bert_reranker");
    folder.edit_weights(|tensors| tensors.get_mut("classifier.bias").unwrap().data.fill(0xff));
    let server = folder.serve(&[]).await;
    let (status, reply) = server.post(SCORE, &json!({"text_1": "a", "text_2": "b"})).await;
    assert!(status == 500 && reply.to_string().contains("not finite"), "{reply}");
    assert_eq!(server.get("/health").await.0, 200);
}
