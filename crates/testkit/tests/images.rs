//! Images in requests, up to what the executor is handed. This file has the APIs.

pub(crate) mod engine;
mod files;
mod processors;
mod remote;

use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hilt_executor::{Limits, Request};
use hilt_serve::Registry;
use hilt_testkit::{FakeGenerator, TestServer, tiny_model};
use serde_json::{Value, json};

use crate::batches::results;
use crate::database::Database;
use crate::several_models::{listed, path_of};
use crate::support::{BATCHES, CHAT, Folder, MESSAGES, RESPONSES, chat, last_prompt, series, with, with_yaml};

/// Its pictures keep their size if that is small, and a token stands for 8 by 8 pixels.
const QWEN: &str = "vision/qwen3_vl";
const COUNT_TOKENS: &str = "/v1/messages/count_tokens";
const NOTE: &str = "[An image was left out here, since this model reads only text.]";

/// A fake executor behind the tokenizer and the image processor in `folder`.
async fn serve_folder(folder: &Path, yaml: &str, args: &[&str]) -> Result<(TestServer, FakeGenerator), String> {
    let settings = with_yaml(yaml, &[&[folder.to_str().unwrap(), "--backend", "fake"], args].concat())?;
    let fake = FakeGenerator::new(Limits { max_seq_len: settings.engine.max_seq_len.unwrap_or(8192), vocab_size: 512 });
    let server = TestServer::start(&settings, &Registry::builtin().with_backend(fake.clone())).await;
    Ok((server.map_err(|error| format!("{error:#}"))?, fake))
}

async fn serve(model: &str, yaml: &str, args: &[&str]) -> (TestServer, FakeGenerator) {
    serve_folder(&tiny_model(model), yaml, args).await.unwrap()
}

/// A file in `models/vision`.
fn fixture(path: &str) -> Vec<u8> {
    std::fs::read(tiny_model("vision").join(path)).unwrap()
}

fn data_url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))
}

/// The URL of one of the pictures that the references were computed on.
fn picture(name: &str) -> String {
    data_url(&fixture(&format!("pictures/{name}")))
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn chat_image(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn responses_image(url: &str) -> Value {
    json!({"type": "input_image", "image_url": url})
}

fn messages_image(url: &str) -> Value {
    match url.split_once(";base64,") {
        Some((_, data)) => {
            json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}})
        }
        None => json!({"type": "image", "source": {"type": "url", "url": url}}),
    }
}

/// A request to chat or Messages with one turn of the user's.
fn showing(parts: &[Value]) -> Value {
    json!({"messages": [{"role": "user", "content": parts}], "max_tokens": 1})
}

fn responses_input(items: Value) -> Value {
    json!({"input": items, "max_output_tokens": 1, "store": false})
}

/// The request that the executor gets for a body.
async fn handed(server: &TestServer, fake: &FakeGenerator, path: &str, body: &Value) -> Request {
    server.ok(path, body).await;
    fake.requests().pop().unwrap()
}

/// The width and the height of each tile.
fn sizes(request: &Request) -> Vec<[usize; 2]> {
    request.images.iter().map(|image| [image.pixels.width(), image.pixels.height()]).collect()
}

/// The message of the 400 that a body must get.
async fn refusal(server: &TestServer, path: &str, body: &Value) -> String {
    let (status, reply) = server.post(path, body).await;
    assert_eq!(status, 400, "{reply}");
    reply["error"]["message"].as_str().unwrap().into()
}

/// What `landscape.png` and `portrait.png` become for [`QWEN`].
const LANDSCAPE: [usize; 2] = [72, 48];
const PORTRAIT: [usize; 2] = [48, 80];

#[tokio::test]
async fn every_api_gives_the_same_prompt_and_counts_its_tokens() {
    let (server, fake) = serve(QWEN, "", &[]).await;
    let url = picture("landscape.png");
    let on_chat = showing(&[text("Look:"), chat_image(&url), text("What is it?")]);
    let expected = handed(&server, &fake, CHAT, &on_chat).await;
    assert_eq!(sizes(&expected), [LANDSCAPE]);
    let placeholders = "<|image_pad|>".repeat(54);
    let turn = format!("user\nLook:<|vision_start|>{placeholders}<|vision_end|>What is it?<|im_end|>");
    assert!(last_prompt(&server, &fake).await.contains(&turn));

    let on_messages = showing(&[text("Look:"), messages_image(&url), text("What is it?")]);
    let parts = [text("Look:"), responses_image(&url), text("What is it?")];
    let bare_url = showing(&[text("Look:"), json!({"type": "image_url", "image_url": url}), text("What is it?")]);
    for (path, body, usage) in [
        (CHAT, bare_url, "prompt_tokens"),
        (MESSAGES, on_messages.clone(), "input_tokens"),
        (RESPONSES, responses_input(json!([{"role": "user", "content": parts}])), "input_tokens"),
    ] {
        assert_eq!(server.ok(path, &body).await["usage"][usage], expected.prompt.len(), "{path}");
        let request = fake.requests().pop().unwrap();
        assert_eq!((&request.prompt, &request.images), (&expected.prompt, &expected.images), "{path}");
    }
    assert_eq!(server.ok("/tokenize", &on_chat).await["tokens"], json!(expected.prompt[..]));
    assert_eq!(server.ok(COUNT_TOKENS, &on_messages).await["input_tokens"], expected.prompt.len());
    assert_eq!(listed(&server, "input_modalities").await, json!([["text", "image"]]));
    assert_eq!(series(&server, "encoded_images_total", "").await, 0.0);
}

#[tokio::test]
async fn the_images_of_tool_results_follow_the_order_of_the_calls() {
    let (server, fake) = serve(QWEN, "", &[]).await;
    let ask = json!({"role": "user", "content": "Take two."});
    // The results come in the other order than the calls.
    let results = [("b", picture("portrait.png")), ("a", picture("landscape.png"))];

    let calls =
        ["a", "b"].map(|id| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}}));
    let [b, a] =
        results.each_ref().map(|(id, url)| json!({"role": "tool", "tool_call_id": id, "content": [chat_image(url)]}));
    let on_chat = json!({"messages": [ask, {"role": "assistant", "tool_calls": calls}, b, a], "max_tokens": 1});

    let calls = ["a", "b"].map(|id| json!({"type": "tool_use", "id": id, "name": "f", "input": {}}));
    let blocks = results.each_ref().map(
        |(id, url)| json!({"type": "tool_result", "tool_use_id": id, "content": [text("Done."), messages_image(url)]}),
    );
    let turns = json!([ask, {"role": "assistant", "content": calls}, {"role": "user", "content": blocks}]);
    let on_messages = json!({"messages": turns, "max_tokens": 1});

    let calls = ["a", "b"].map(|id| json!({"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"}));
    let [b, a] = results
        .each_ref()
        .map(|(id, url)| json!({"type": "function_call_output", "call_id": id, "output": [responses_image(url)]}));
    let on_responses = responses_input(json!([ask, calls[0], calls[1], b, a]));

    for (path, body) in [(CHAT, on_chat), (MESSAGES, on_messages), (RESPONSES, on_responses)] {
        assert_eq!(sizes(&handed(&server, &fake, path, &body).await), [LANDSCAPE, PORTRAIT], "{path}");
        assert!(!last_prompt(&server, &fake).await.contains("left out"), "{path}");
    }
}

#[tokio::test]
async fn an_image_is_shown_even_where_the_template_has_no_place_for_one() {
    let body = json!({"max_tokens": 1, "messages": [
        {"role": "system", "content": [text("Our logo:"), chat_image(&picture("portrait.png"))]},
        {"role": "user", "content": [chat_image(&picture("landscape.png"))]},
    ]});
    // The first drops the images of a system turn, and the second knows no parts at all.
    let only_for_users = "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}\
        {% for part in m.content %}{{ part.text }}{% if part.type == 'image' and m.role == 'user' %}\
        <|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}|{% endfor %}";
    let only_text = "{% for m in messages %}{{ m.content + '|' }}{% endfor %}";
    for template in [only_for_users, only_text] {
        let (server, fake) = serve(QWEN, "", &["--chat-template", template]).await;
        assert_eq!(sizes(&handed(&server, &fake, CHAT, &body).await), [PORTRAIT, LANDSCAPE]);
        let prompt = last_prompt(&server, &fake).await.replace("<|image_pad|>", "");
        assert_eq!(prompt, "Our logo:<|vision_start|><|vision_end|>|<|vision_start|><|vision_end|>|");
    }

    let (server, _) = serve(QWEN, "", &["--chat-template", "{{ messages[0].role }}"]).await;
    let cause = refusal(&server, CHAT, &body).await;
    assert_eq!(cause, "messages[0].content[1]: the model's chat template leaves this image out");
}

#[tokio::test]
async fn stored_responses_and_batches_keep_their_images() {
    let database = Database::sqlite();
    let (server, fake) = serve(QWEN, "", &["--store", &database.url]).await;
    let turn = |name: &str, previous: &Value| {
        let input = json!([{"role": "user", "content": [responses_image(&picture(name))]}]);
        json!({"input": input, "max_output_tokens": 1, "previous_response_id": previous["id"]})
    };
    let first = server.ok(RESPONSES, &turn("landscape.png", &Value::Null)).await;
    assert_eq!(sizes(&handed(&server, &fake, RESPONSES, &turn("portrait.png", &first)).await), [LANDSCAPE, PORTRAIT]);

    let item = |index: usize, url: &str| {
        let params = with(showing(&[messages_image(url)]), json!({"model": "any"}));
        json!({"custom_id": format!("item-{index}"), "params": params})
    };
    let items = [item(0, &picture("portrait.png")), item(1, &data_url(b"no picture"))];
    let (counts, _) = results(&server, &server.ok(BATCHES, &json!({"requests": items})).await).await;
    assert_eq!(counts, json!({"succeeded": 1, "errored": 1}));
    assert_eq!(sizes(&fake.requests().pop().unwrap()), [PORTRAIT]);
}

#[tokio::test]
async fn markers_that_a_client_types_stay_text() {
    for (model, markers) in [
        ("vision/idefics3", "<fake_token_around_image><row_1_col_1><global-img><image>"),
        (QWEN, "<|vision_start|><|image_pad|><|vision_end|>"),
        ("vision/gemma3", "<start_of_image><image_soft_token><end_of_image>"),
        ("vision/gemma4", "<|image><|image|><image|>"),
    ] {
        // Some tokenizers do not call these tokens special.
        let folder = Folder::of(model);
        folder.edit("tokenizer.json", |tokenizer| {
            for token in tokenizer["added_tokens"].as_array_mut().unwrap() {
                let content = token["content"].as_str().unwrap();
                token["special"] = (!content.contains("image") && !content.contains("vision")).into();
            }
        });
        let (server, fake) = serve_folder(folder.path(), "", &[]).await.unwrap();
        let marker_ids = server.encode(markers).await;
        let count_markers = |request: &Request| request.prompt.iter().filter(|id| marker_ids.contains(id)).count();

        assert_eq!(count_markers(&handed(&server, &fake, CHAT, &showing(&[text(markers)])).await), 0, "{model}");
        let image = chat_image(&picture("square.png"));
        let alone = handed(&server, &fake, CHAT, &showing(std::slice::from_ref(&image))).await;
        let between = handed(&server, &fake, CHAT, &showing(&[text(markers), image, text(markers)])).await;
        assert!(count_markers(&alone) > 0, "{model}");
        assert_eq!((count_markers(&between), sizes(&between)), (count_markers(&alone), sizes(&alone)), "{model}");
    }
}

#[tokio::test]
async fn a_model_that_does_not_see_gets_a_note_or_refuses_and_opens_nothing() {
    let without_processor = Folder::of(QWEN);
    without_processor.remove("processor_config.json");
    for (folder, args) in [
        (tiny_model("llama3"), &[][..]),
        (tiny_model(QWEN), &["--limit-mm-per-prompt", "image=0"]),
        (without_processor.path().into(), &[]),
    ] {
        let (server, fake) = serve_folder(&folder, "", args).await.unwrap();
        let cause = refusal(&server, CHAT, &showing(&[chat_image(&picture("square.png"))])).await;
        assert_eq!(cause, "messages[0].content[0].type: `image_url` parts are not supported, only text");

        let body = showing(&[messages_image("no URL"), text("Hi")]);
        let tokens = server.ok("/tokenize", &showing(&[text(NOTE), text("Hi")])).await["count"].take();
        assert_eq!(server.ok(COUNT_TOKENS, &body).await["input_tokens"], tokens);
        assert!(fake.requests().is_empty());
        assert_eq!(listed(&server, "input_modalities").await, json!([null]));
    }
}

#[tokio::test]
async fn a_repeated_image_is_resized_once_unless_the_cache_is_off() {
    for (args, is_shared) in [(&[][..], true), (&["--mm-processor-cache-gb", "0"], false)] {
        let (server, fake) = serve(QWEN, "", args).await;
        let url = picture("landscape.png");
        let first = handed(&server, &fake, CHAT, &showing(&[chat_image(&url)])).await;
        let again = handed(&server, &fake, MESSAGES, &showing(&[text("Again"), messages_image(&url)])).await;
        assert_eq!(Arc::ptr_eq(&first.images[0].pixels, &again.images[0].pixels), is_shared);
    }
}

#[tokio::test]
async fn too_many_images_or_tokens_are_too_long_and_truncation_drops_whole_images() {
    let (server, fake) = serve(QWEN, "limit_mm_per_prompt: {image: 2, video: 0}\nmax_seq_len: 200", &[]).await;
    let names = ["square.png", "portrait.png", "landscape.png"];
    let (status, reply) = server.post(CHAT, &showing(&names.map(|name| chat_image(&picture(name))))).await;
    assert_eq!((status, &reply["error"]["code"]), (400, &json!("context_length_exceeded")));
    assert!(reply.to_string().contains("it has 3 images, and this server's --limit-mm-per-prompt allows 2"), "{reply}");

    let two = [chat_image(&picture("portrait.png")), chat_image(&picture("landscape.png"))];
    let long = showing(&[&two[..], &[text(&"x ".repeat(60))]].concat());
    assert!(refusal(&server, CHAT, &long).await.contains("maximum context length is 200"));

    // The cut falls inside the first image.
    let cut = handed(&server, &fake, CHAT, &with(showing(&two), json!({"truncate_prompt_tokens": 90}))).await;
    assert_eq!((sizes(&cut), cut.images[0].tokens.clone()), (vec![LANDSCAPE], 2..56));
    assert!(last_prompt(&server, &fake).await.starts_with("<|vision_end|><|vision_start|><|image_pad|>"));

    let turns = names.map(|name| {
        [
            json!({"role": "user", "content": [responses_image(&picture(name))]}),
            json!({"role": "assistant", "content": "A"}),
        ]
    });
    let body = with(responses_input(json!(turns.as_flattened()[..5])), json!({"truncation": "auto"}));
    assert_eq!(sizes(&handed(&server, &fake, RESPONSES, &body).await), [PORTRAIT, LANDSCAPE]);
}

#[tokio::test]
async fn a_routers_token_ids_must_match_the_images_that_come_with_them() {
    let (server, fake) = serve(QWEN, "", &[]).await;
    let body = showing(&[chat_image(&picture("landscape.png"))]);
    let plain = handed(&server, &fake, CHAT, &body).await;
    let ids = json!({"prompt_token_ids": plain.prompt[..]});
    assert_eq!(handed(&server, &fake, CHAT, &with(body, ids.clone())).await.images, plain.images);
    let other = with(showing(&[chat_image(&picture("portrait.png"))]), ids);
    assert!(refusal(&server, CHAT, &other).await.contains("placeholder tokens do not match its images"));
}

#[tokio::test]
async fn a_part_that_gives_no_image_is_refused_by_its_path() {
    let (server, _) = serve(QWEN, "", &[]).await;
    let url = picture("square.png");
    let source = |source: Value| showing(&[json!({"type": "image", "source": source})]);
    let by_id = json!([{"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}]);
    let sharp = json!({"type": "image_url", "image_url": {"url": url, "detail": "sharp"}});
    let decoding = json!({"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}});
    for (path, body, param) in [
        (CHAT, showing(&[json!({"type": "image_url"})]), "messages[0].content[0].image_url.url"),
        (CHAT, showing(&[sharp]), "messages[0].content[0].image_url.detail"),
        (CHAT, showing(&[json!({"type": "video_url"})]), "messages[0].content[0].type"),
        (CHAT, with(showing(&[chat_image(&url)]), decoding.clone()), "media_io_kwargs.image"),
        (RESPONSES, responses_input(by_id), "input[0].content[0].file_id"),
        (MESSAGES, source(json!({"type": "base64", "data": 7})), "messages[0].content[0].source.data"),
        (MESSAGES, source(json!({"type": "file", "file_id": "1"})), "messages[0].content[0].source.file_id"),
        (COUNT_TOKENS, source(json!({})), "messages[0].content[0].source.type"),
    ] {
        let cause = refusal(&server, path, &body).await;
        assert!(cause.contains(param), "{cause}");
    }
    server.ok(CHAT, &with(chat(json!({"max_tokens": 1})), decoding)).await;
}

#[tokio::test]
async fn each_of_several_models_has_its_own_limit() {
    let yaml = json!({"models": [{"model": path_of(QWEN), "served_model_name": "blind", "limit_mm_per_prompt": {"image": 0}}]});
    let (server, _) = serve(QWEN, &yaml.to_string(), &["--limit-mm-per-prompt", r#"{"image": 1}"#]).await;
    assert_eq!(listed(&server, "input_modalities").await, json!([["text", "image"], null]));
}

#[tokio::test]
async fn settings_that_cannot_work_stop_start_up() {
    for (args, cause) in [
        (["--limit-mm-per-prompt", "4"], "expected counts such as image=4"),
        (["--limit-mm-per-prompt", "images=4"], "and not `images`"),
        (["--allowed-media-domains", "https://images.example"], "with no scheme, port or wildcard"),
        (["--allowed-media-domains", "images.example:8080"], "with no scheme, port or wildcard"),
        (["--allowed-media-domains", "*.example"], "with no scheme, port or wildcard"),
        (["--mm-processor-kwargs", r#"{"fps": 2}"#], "`fps` cannot be set; this model takes size, min_pixels"),
        (["--mm-processor-kwargs", r#"{"max_pixels": 0}"#], "max_pixels: invalid value"),
        (["--mm-processor-cache-gb", "inf"], "must be 0 or more"),
    ] {
        let error = serve_folder(&tiny_model(QWEN), "", &args).await.err().expect(cause);
        assert!(error.contains(cause), "{error}");
    }
}
