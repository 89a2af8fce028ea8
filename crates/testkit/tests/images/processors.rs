//! Each family's tiles, tokens and pixels, against those of its processor in `transformers`.

use hilt_executor::Request;
use hilt_testkit::tiny_model;
use serde_json::{Value, json};

use super::files::png_header;
use super::{QWEN, chat_image, data_url, fixture, handed, picture, refusal, serve, serve_folder, showing, sizes};
use crate::support::{CHAT, Folder, largest, numbers, read_json, with};

/// The chat request for one of the `cases` in an `expected.json`.
pub(super) fn request_for(case: &Value) -> Value {
    let mut messages = case["messages"].clone();
    for message in messages.as_array_mut().unwrap() {
        for part in message["content"].as_array_mut().unwrap() {
            if let Some(name) = part["picture"].as_str() {
                *part = chat_image(&picture(name));
            }
        }
    }
    json!({"messages": messages, "max_tokens": 1})
}

/// Resizers round their weights differently, so a byte may be a little off.
fn assert_matches(request: &Request, case: &Value, model: &str) {
    let name = format!("{model} {}", case["name"]);
    assert_eq!(json!(request.prompt[..]), case["ids"], "{name}");
    let tiles = case["images"].as_array().unwrap();
    assert_eq!(request.images.len(), tiles.len(), "{name}");
    for (image, tile) in request.images.iter().zip(tiles) {
        let found = json!([image.tokens.start, image.tokens.len(), image.pixels.width(), image.pixels.height()]);
        assert_eq!(found, json!(["first_token", "tokens", "width", "height"].map(|key| &tile[key])), "{name}");
        let expected = fixture(tile["rgb"].as_str().unwrap());
        let errors: Vec<f64> = image.pixels.rgb().iter().zip(expected).map(|(a, b)| a.abs_diff(b).into()).collect();
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        assert!(largest(&errors) <= 2.0 && mean < 0.1, "{name}: {} at most, and {mean} on average", largest(&errors));
    }
}

#[tokio::test]
async fn prompts_and_pixels_are_those_of_transformers() {
    let models = "idefics3 smolvlm qwen3_vl qwen3_vl_moe qwen3_5 gemma3 gemma4 gemma4_edge gemma4_unified";
    for model in models.split(' ').map(|name| format!("vision/{name}")) {
        let (server, fake) = serve(&model, "", &[]).await;
        let expected = read_json(&tiny_model(&model).join("expected.json"));
        for case in expected["cases"].as_array().unwrap() {
            assert_matches(&handed(&server, &fake, CHAT, &request_for(case)).await, case, &model);
        }
        let normalization = fake.requests()[0].images[0].pixels.normalization();
        for (key, found) in [("scale", normalization.scale), ("offset", normalization.offset)] {
            let expected = numbers(&expected["normalization"][key]).into_iter().map(|number| number as f32);
            assert_eq!(Vec::from(found), Vec::from_iter(expected), "{model} {key}");
        }
    }
}

#[tokio::test]
async fn so_they_are_when_gemma_3_pans_and_scans() {
    let expected = read_json(&tiny_model("vision/pan_and_scan.json"));
    let folder = Folder::of("vision/gemma3");
    folder.edit("processor_config.json", |config| {
        config["image_processor"]["size"] = json!({"height": expected["side"], "width": expected["side"]});
    });
    let (server, fake) = serve_folder(folder.path(), "", &[]).await.unwrap();
    for case in expected["cases"].as_array().unwrap() {
        let body = with(request_for(case), json!({"mm_processor_kwargs": expected["kwargs"]}));
        assert_matches(&handed(&server, &fake, CHAT, &body).await, case, "pan and scan");
    }
}

#[tokio::test]
async fn published_settings_give_the_tiles_and_tokens_of_transformers_at_every_size() {
    let families = read_json(&tiny_model("vision/sizes.json"))["families"].take();
    for (family, expected) in families.as_object().unwrap() {
        let folder = Folder::of(&format!("vision/{family}"));
        folder.write("processor_config.json", expected["processor_config"].to_string());
        let (server, _) = serve_folder(folder.path(), "", &[]).await.unwrap();
        let placeholder = match family.as_str() {
            "idefics3" | "smolvlm" => "<image>",
            "qwen3_vl" => "<|image_pad|>",
            "gemma3" => "<image_soft_token>",
            _ => "<|image|>",
        };
        let placeholder = server.encode(placeholder).await[0];

        for size in expected["sizes"].as_array().unwrap() {
            let [width, height] = ["width", "height"].map(|key| size[key].as_u64().unwrap() as u32);
            let body = showing(&[chat_image(&data_url(&png_header(width, height)))]);
            let (status, mut reply) = server.post("/tokenize", &body).await;
            assert_eq!(status, if size["error"].is_null() { 200 } else { 400 }, "{family} {size}: {reply}");
            let Ok(ids) = serde_json::from_value::<Vec<u32>>(reply["tokens"].take()) else { continue };

            let runs: Vec<_> = ids.split(|&id| id != placeholder).filter(|run| !run.is_empty()).collect();
            assert_eq!(
                json!([runs.len(), runs.concat().len()]),
                json!([size["tiles"], size["tokens"]]),
                "{family} {size}"
            );
            if !size["rows"].is_null() {
                let last_tile = server.encode(&format!("<row_{}_col_{}>", size["rows"], size["columns"])).await;
                assert!(ids.contains(&last_tile[0]), "{family} {size}");
            }
        }
    }
}

#[tokio::test]
async fn the_older_layout_of_the_files_gives_the_same_images() {
    let folder = Folder::of("vision/idefics3");
    folder.edit("processor_config.json", |config| {
        let keys = config.as_object_mut().unwrap().remove("image_processor").unwrap();
        folder.write("preprocessor_config.json", keys.to_string());
    });
    let template = std::fs::read_to_string(folder.file("chat_template.jinja")).unwrap();
    folder.remove("chat_template.jinja");
    folder.write("chat_template.json", json!({"chat_template": template}).to_string());
    folder.set("tokenizer_config.json", json!({"chat_template": "Only text: {{ messages[0].content }}"}));
    let (server, fake) = serve_folder(folder.path(), "", &[]).await.unwrap();
    let case = &read_json(&folder.file("expected.json"))["cases"][0];
    assert_matches(&handed(&server, &fake, CHAT, &request_for(case)).await, case, "idefics3");

    folder.set("preprocessor_config.json", json!({"resample": 4}));
    let error = serve_folder(folder.path(), "", &[]).await.err().unwrap();
    assert!(error.contains("`resample: 4` is not supported; `--limit-mm-per-prompt image=0` serves"), "{error}");
}

#[tokio::test]
async fn a_request_may_ask_for_fewer_tokens_but_not_for_more_than_the_server_takes() {
    let url = picture("landscape.png");
    let with_kwargs = |kwargs: Value| with(showing(&[chat_image(&url)]), json!({"mm_processor_kwargs": kwargs}));

    let (server, fake) = serve("vision/idefics3", "", &[]).await;
    let low_detail = showing(&[json!({"type": "image_url", "image_url": {"url": url, "detail": "low"}})]);
    for body in [low_detail, with_kwargs(json!({"do_image_splitting": false}))] {
        assert_eq!(sizes(&handed(&server, &fake, CHAT, &body).await), [[32, 32]]);
    }

    let (server, fake) = serve(QWEN, "", &[]).await;
    assert_eq!(sizes(&handed(&server, &fake, CHAT, &with_kwargs(json!({"max_pixels": 1024}))).await), [[32, 24]]);
    for (kwargs, cause) in [
        (json!({"min_pixels": 100_000, "max_pixels": 100_000}), "this server encodes at most"),
        (json!({"min_pixels": u32::MAX, "max_pixels": u32::MAX}), "maximum context length"),
        (json!({"max_pixels": -1}), "mm_processor_kwargs: max_pixels: invalid value"),
        (json!({"patch_size": 1}), "mm_processor_kwargs: `patch_size` cannot be set"),
        (json!("small"), "mm_processor_kwargs: expected an object"),
    ] {
        let message = refusal(&server, CHAT, &with_kwargs(kwargs)).await;
        assert!(message.contains(cause), "{message}");
    }

    let (server, fake) = serve(QWEN, "mm_processor_kwargs: {max_pixels: 1024}", &[]).await;
    assert_eq!(sizes(&handed(&server, &fake, CHAT, &with_kwargs(json!({}))).await), [[32, 24]]);
    let message = refusal(&server, CHAT, &with_kwargs(json!({"max_pixels": 2048}))).await;
    assert!(message.contains("more tokens than this server's --mm-processor-kwargs"), "{message}");
}
