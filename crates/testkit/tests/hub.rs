//! Downloads, from a mock hub on a loopback port.

mod gguf;
mod mock;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use self::mock::{COMMIT, ERROR_PAGE, Fault, Hub};
use crate::command_line::{launch, serve};
use crate::inspect;
use crate::multimodal_wrappers::{as_on_the_hub, wrapped};
use crate::support::{Folder, files_in, read_json};
use crate::tokenizer_files::{tiktoken_config, tiktoken_file};

const SHARD: &str = "model-00002-of-00002.safetensors";
const OFFLINE: (&str, &str) = ("HF_HUB_OFFLINE", "1");

/// A hub, and a user of it whose cache starts empty.
struct User {
    hub: Hub,
    home: TempDir,
}

impl User {
    fn new() -> Self {
        Self { hub: Hub::start(), home: TempDir::new().unwrap() }
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = serve(args);
        command.args(["--backend", "fake"]).env("HOME", self.home.path()).env("HF_ENDPOINT", &self.hub.endpoint);
        command
    }

    fn inspect(&self, model: &str) -> Result<String, String> {
        let mut command = inspect::command(&[model]);
        inspect::output(command.env("HOME", self.home.path()).env("HF_ENDPOINT", &self.hub.endpoint))
    }

    /// Starts a server on `org/model`, and stops it. If it fails, gives its log.
    fn start(&self, variables: &[(&str, &str)]) -> Result<(), String> {
        launch(self.command(&["org/model"]).envs(variables.iter().copied())).map(drop)
    }

    fn cache(&self, path: &str) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub").join(path)
    }

    fn cached(&self, file: &str) -> PathBuf {
        self.cache(&format!("models--org--model/snapshots/{COMMIT}/{file}"))
    }

    fn blob(&self, file: &str) -> PathBuf {
        self.cache(&format!("models--org--model/blobs/{}", self.hub.etag(file)))
    }

    fn has_true_copy(&self, file: &str) -> bool {
        fs::read(self.cached(file)).is_ok_and(|bytes| bytes == self.hub.state().files[file])
    }

    /// The offsets that `file` was asked for from, since downloads were last looked at.
    fn offsets(&self, file: &str) -> Vec<usize> {
        self.hub.take_downloads().into_iter().filter(|(name, _)| name == file).map(|(_, offset)| offset).collect()
    }
}

fn write(path: &Path, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

#[test]
fn a_model_is_downloaded_once_into_the_python_clients_layout_and_then_works_offline() {
    let user = User::new();
    let log = user.start(&[OFFLINE]).unwrap_err();
    assert!(log.contains("config.json is not in the cache"), "{log}");
    assert!(user.hub.state().requests.is_empty());

    user.start(&[]).unwrap();
    let downloads = user.hub.take_downloads();
    assert_eq!(downloads.len(), 7, "{downloads:?}");
    for (file, _) in downloads {
        assert!(file != "expected.json" && user.has_true_copy(&file), "{file}");
        assert_eq!(fs::read_link(user.cached(&file)).unwrap(), Path::new("../../blobs").join(user.hub.etag(&file)));
    }
    assert_eq!(fs::read_to_string(user.cache("models--org--model/refs/main")).unwrap(), COMMIT);
    assert!(user.cache(&format!("models--org--model/.no_exist/{COMMIT}/chat_template.jinja")).is_file());

    user.start(&[]).unwrap();
    user.start(&[OFFLINE]).unwrap();
    assert_eq!(user.hub.take_downloads(), []);

    user.hub.state().is_down = true;
    user.start(&[]).unwrap();
}

#[test]
fn an_eagle3_head_is_downloaded_without_a_tokenizer_unless_its_config_is_refused() {
    let model = Folder::of("llama3");
    model.write(
        "options.yaml",
        "speculative_config: {decoding_type: Eagle3, speculative_model: org/model, max_draft_len: 3}",
    );
    let options = model.file("options.yaml");
    let args = [model.arg(), "--config", options.to_str().unwrap()];

    let user = User::new();
    let log = launch(&mut user.command(&args)).map(drop).unwrap_err();
    assert!(log.contains("num_hidden_layers is 3, which is not supported for an Eagle3 head"), "{log}");
    assert_eq!(user.offsets(SHARD), [0_usize; 0]);

    let user = User::new();
    let head = Folder::of("draft_heads/eagle3_speculators");
    let files = ["config.json", "model.safetensors"];
    user.hub.state().files = files.map(|file| (file.to_owned(), fs::read(head.file(file)).unwrap())).into();
    launch(&mut user.command(&args)).unwrap();
    assert!(files.iter().all(|file| user.has_true_copy(file)));
}

#[test]
fn a_tiktoken_file_is_downloaded_in_place_of_a_tokenizer_json() {
    let folder = Folder::of("llama3");
    for args in [&["org/model"][..], &[folder.arg(), "--tokenizer", "org/model"]] {
        let user = User::new();
        user.hub.state().files.remove("tokenizer.json");
        let log = launch(&mut user.command(args)).map(drop).unwrap_err();
        assert!(log.contains("tokenizer.json was not found"), "{log}");

        let user = User::new();
        user.hub.state().files.remove("tokenizer.json");
        user.hub.state().files.insert("tiktoken.model".into(), tiktoken_file().into());
        user.hub.state().files.insert("tokenizer_config.json".into(), tiktoken_config().to_string().into());
        launch(&mut user.command(args)).unwrap();
        assert!(user.has_true_copy("tiktoken.model"));

        launch(user.command(args).envs([OFFLINE])).unwrap();
        user.hub.state().is_down = true;
        launch(&mut user.command(args)).unwrap();
    }
}

#[test]
fn an_error_page_is_never_cached() {
    for (file, status, cause) in [
        ("config.json", 403, "403 Forbidden"),
        ("tokenizer_config.json", 404, "404 Not Found"),
        ("generation_config.json", 503, "gave up after 6 attempts"),
        (SHARD, 403, "403 Forbidden"),
        (SHARD, 200, "a proxy may have sent a page"),
    ] {
        let user = User::new();
        user.hub.fail("GET", file, &[Fault::Page(status); 6]);
        let log = user.start(&[]).unwrap_err();
        assert!(log.contains(file) && log.contains(cause) && !log.contains("<html>"), "{log}");
        assert!(!user.cached(file).exists() && !user.blob(file).exists(), "{file}");

        user.hub.fail("GET", file, &[]);
        user.start(&[]).unwrap();
        assert!(user.has_true_copy(file), "{file}");
    }
}

#[test]
fn an_optional_file_that_is_refused_is_not_taken_to_be_absent() {
    let user = User::new();
    user.hub.fail("HEAD", "tokenizer_config.json", &[Fault::Page(403)]);
    assert!(user.start(&[]).unwrap_err().contains("tokenizer_config.json: 127.0.0.1 answered 403"));
    user.start(&[]).unwrap();
    assert!(user.has_true_copy("tokenizer_config.json"));
}

#[test]
fn a_damaged_cache_heals_but_keeps_a_users_edit() {
    let user = User::new();
    user.hub.state().files.insert("chat_template.jinja".into(), b"{{ messages[0].content }}".into());
    user.start(&[]).unwrap();
    user.hub.take_downloads();
    let first_shard = "model-00001-of-00002.safetensors";
    let cut_short = user.hub.state().files[first_shard][..50_000].to_vec();
    let damage = [
        ("config.json", ERROR_PAGE.as_bytes()),
        ("generation_config.json", br#"{"code": 403, "msg": "Forbidden"}"#),
        ("tokenizer.json", b""),
        ("chat_template.jinja", ERROR_PAGE.as_bytes()),
        (first_shard, &cut_short),
        (SHARD, ERROR_PAGE.as_bytes()),
    ];
    for (file, bytes) in damage {
        fs::write(user.blob(file), bytes).unwrap();
    }
    let mut edited = read_json(&user.cached("tokenizer_config.json"));
    edited["model_max_length"] = 99.into();
    fs::write(user.cached("tokenizer_config.json"), edited.to_string()).unwrap();

    let log = user.start(&[OFFLINE]).unwrap_err();
    assert!(log.contains("config.json is damaged"), "{log}");
    user.start(&[]).unwrap();
    assert_eq!(user.hub.take_downloads(), damage.map(|(file, _)| (file.to_owned(), 0)));
    assert!(damage.iter().all(|(file, _)| user.has_true_copy(file)));
    assert_eq!(read_json(&user.cached("tokenizer_config.json")), edited);
    assert_eq!(fs::read_to_string(user.blob("config.json").with_added_extension("damaged")).unwrap(), ERROR_PAGE);
}

#[test]
fn an_odd_file_that_has_the_hubs_hash_is_not_damaged() {
    let user = User::new();
    user.hub.state().files.insert("generation_config.json".into(), br#"{"message": "Hello"}"#.into());
    user.start(&[]).unwrap();
    user.start(&[OFFLINE]).unwrap();
}

#[test]
fn a_download_that_fails_for_a_while_resumes() {
    let cases: [(&[Fault], &[usize]); 6] = [
        (&[Fault::Cut(1000), Fault::Cut(500)], &[0, 1000, 1500]),
        // There are more cuts than retries, but each attempt gets further.
        (&[Fault::Cut(1); 7], &[0, 1, 2, 3, 4, 5, 6, 7]),
        (&[Fault::Stall(1000), Fault::Silence], &[0, 1000, 1000]),
        (&[Fault::Cut(1000), Fault::IgnoreRange], &[0, 1000]),
        (&[Fault::Cut(1000), Fault::Page(429), Fault::Page(502)], &[0, 1000, 1000, 1000]),
        (&[Fault::Corrupt], &[0, 0]),
    ];
    for (faults, offsets) in cases {
        let user = User::new();
        user.hub.fail("GET", SHARD, faults);
        user.start(&[("HF_HUB_DOWNLOAD_TIMEOUT", "2")]).unwrap();
        assert_eq!(user.offsets(SHARD), offsets);
        assert!(user.has_true_copy(SHARD));
    }
}

#[test]
fn a_hub_that_does_not_describe_a_file_is_asked_again() {
    let user = User::new();
    user.hub.fail("HEAD", "config.json", &[Fault::Silence, Fault::Page(503)]);
    user.start(&[("HF_HUB_ETAG_TIMEOUT", "1")]).unwrap();
}

#[test]
fn the_next_process_resumes_unless_what_was_left_is_wrong() {
    let user = User::new();
    user.hub.fail("GET", SHARD, &[Fault::Cut(1000), Fault::Page(403)]);
    user.start(&[]).unwrap_err();
    user.hub.take_downloads();
    user.start(&[]).unwrap();
    assert_eq!(user.offsets(SHARD), [1000]);
    assert!(user.has_true_copy(SHARD));

    for left in [ERROR_PAGE.into(), vec![0; 5_000_000]] {
        let user = User::new();
        write(&user.blob(SHARD).with_added_extension("incomplete"), &left);
        user.start(&[]).unwrap();
        assert_eq!(user.offsets(SHARD), [left.len(), 0]);
        assert!(user.has_true_copy(SHARD));
    }
}

#[test]
fn a_file_with_the_wrong_hash_is_refused() {
    for file in [SHARD, "tokenizer.json"] {
        let user = User::new();
        user.hub.fail("GET", file, &[Fault::Corrupt; 2]);
        let log = user.start(&[]).unwrap_err();
        assert!(log.contains(&format!("does not have the hash {}", user.hub.etag(file))), "{log}");
        assert!(!user.blob(file).exists());
    }
}

#[test]
fn a_mirrors_etags_need_not_be_hashes() {
    let user = User::new();
    user.hub.state().is_mirror = true;
    write(&user.blob(SHARD).with_added_extension("incomplete"), ERROR_PAGE);
    user.start(&[]).unwrap();
    assert!(user.has_true_copy(SHARD));
}

#[test]
fn a_process_waits_for_the_python_clients_lock_and_then_uses_its_file() {
    let user = User::new();
    let path = user.cache(&format!(".locks/models--org--model/{}.lock", user.hub.etag(SHARD)));
    write(&path, "");
    let lock = fs::File::open(path).unwrap();
    lock.lock().unwrap();

    let mut child = user.command(&["org/model"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    let has_waited = log.any(|line| line.unwrap().contains("waiting for another process"));
    let bytes = user.hub.state().files[SHARD].clone();
    write(&user.blob(SHARD), bytes);
    lock.unlock().unwrap();
    let ready_line = BufReader::new(child.stdout.take().unwrap()).lines().next();
    child.kill().unwrap();
    child.wait().unwrap();

    assert!(has_waited && ready_line.is_some());
    assert!(user.offsets(SHARD).is_empty() && user.has_true_copy(SHARD));
}

#[test]
fn processes_that_start_together_download_each_file_once() {
    let user = User::new();
    // The first process holds the lock while it waits to retry.
    user.hub.fail("GET", SHARD, &[Fault::Cut(1000)]);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| user.start(&[]).unwrap());
        }
    });
    let downloads = user.hub.take_downloads();
    assert_eq!(downloads.iter().filter(|(_, offset)| *offset == 0).count(), 7, "{downloads:?}");
    assert!(downloads.iter().all(|(file, _)| user.has_true_copy(file)));
}

#[test]
fn the_token_is_found_as_the_python_client_finds_it_and_goes_only_to_the_hub() {
    let cases: [(&[(&str, &str)], &str); 7] = [
        (&[("HF_TOKEN", "secret\n"), ("HUGGING_FACE_HUB_TOKEN", "old")], ""),
        (&[("HF_TOKEN", ""), ("HUGGING_FACE_HUB_TOKEN", " secret\r\n")], ""),
        (&[("HF_TOKEN", "\n")], ".cache/huggingface/token"),
        (&[("HF_HOME", "~/hf")], "hf/token"),
        (&[("HF_HOME", "${HOME}/hf")], "hf/token"),
        (&[("XDG_CACHE_HOME", "~/xdg")], "xdg/huggingface/token"),
        (&[("HF_TOKEN_PATH", "$HOME/key")], "key"),
    ];
    for (variables, token_file) in cases {
        let user = User::new();
        user.hub.state().token = Some("secret");
        if !token_file.is_empty() {
            write(&user.home.path().join(token_file), "\u{feff}secret\r\n");
        }
        user.start(variables).unwrap();
        let requests = user.hub.state().requests.clone();
        assert!(requests.iter().any(|request| request.is_to_storage));
        assert!(requests.iter().all(|request| request.authorization.is_none() == request.is_to_storage));
    }
}

#[test]
fn a_token_that_does_not_work_is_named_and_never_shown() {
    let user = User::new();
    user.hub.state().token = Some("hunter2");
    let cases: [(&[(&str, &str)], &str); 4] = [
        (&[], "set HF_TOKEN if the model is private"),
        (&[("HF_TOKEN", "hunter2"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true")], "401 Unauthorized"),
        (&[("HF_TOKEN", "hunter2-expired")], "that HF_TOKEN gives access"),
        (&[("HF_TOKEN", "hunter2\u{7}")], "has a character that cannot be sent"),
    ];
    for (variables, cause) in cases {
        let log = user.start(variables).unwrap_err();
        assert!(log.contains("org/model") && log.contains(cause) && !log.contains("hunter2"), "{log}");
    }
}

#[test]
fn the_cache_is_where_the_python_client_has_it() {
    let cases: [(&[(&str, &str)], &str); 3] = [
        (&[("HF_HOME", "~/a"), ("HF_HUB_CACHE", "")], "a/hub"),
        (&[("HF_HOME", "~/a"), ("HUGGINGFACE_HUB_CACHE", "~/b")], "b"),
        (&[("HUGGINGFACE_HUB_CACHE", "~/b"), ("HF_HUB_CACHE", "$HOME/c")], "c"),
    ];
    for (variables, cache) in cases {
        let user = User::new();
        user.start(variables).unwrap();
        assert!(user.home.path().join(cache).join("models--org--model/refs/main").is_file(), "{cache}");
    }
}

#[test]
fn a_renamed_model_a_pull_request_and_an_endpoint_with_a_slash() {
    let user = User::new();
    user.hub.state().token = Some("secret");
    let mut command = user.command(&["org/renamed", "--revision", "refs/pr/1"]);
    launch(command.env("HF_TOKEN", "secret").env("HF_ENDPOINT", format!("{}/", user.hub.endpoint))).unwrap();
    assert_eq!(user.hub.state().requests[0].path, "/org/renamed/resolve/refs%2Fpr%2F1/config.json");
    assert_eq!(fs::read_to_string(user.cache("models--org--renamed/refs/refs/pr/1")).unwrap(), COMMIT);
}

#[test]
fn a_failed_update_leaves_the_old_commit_in_use() {
    let user = User::new();
    user.start(&[]).unwrap();
    user.hub.take_downloads();
    user.hub.state().commit = COMMIT.replace('0', "f");
    *user.hub.state().files.get_mut(SHARD).unwrap().last_mut().unwrap() ^= 1;
    // A file in the way of the new snapshot stands for a cache that is read-only.
    let obstacle = user.cache(&format!("models--org--model/snapshots/{}", COMMIT.replace('0', "f")));
    write(&obstacle, "");
    user.start(&[]).unwrap();
    fs::remove_file(obstacle).unwrap();

    user.hub.fail("GET", SHARD, &[Fault::Page(403)]);
    user.start(&[]).unwrap_err();
    user.start(&[OFFLINE]).unwrap();

    // Files that did not change are not downloaded again.
    user.start(&[]).unwrap();
    assert_eq!(user.hub.take_downloads(), [(SHARD.to_owned(), 0), (SHARD.to_owned(), 0)]);
    assert_eq!(fs::read_to_string(user.cache("models--org--model/refs/main")).unwrap(), COMMIT.replace('0', "f"));
}

#[test]
fn named_templates_are_downloaded_and_a_stale_index_is_not() {
    let user = User::new();
    let folder = Folder::of("llama3");
    folder.edit_weights(|_| {});
    let template = "additional_chat_templates/tool_use.jinja";
    user.hub.state().files.extend([
        ("model.safetensors".into(), fs::read(folder.file("model.safetensors")).unwrap()),
        (template.into(), b"{{ tools }}".into()),
        ("additional_chat_templates/README.md".into(), b"Notes".into()),
    ]);
    user.start(&[]).unwrap();
    assert!(user.has_true_copy("model.safetensors") && user.has_true_copy(template));
    assert_eq!(user.hub.take_downloads().len(), 6);
}

#[test]
fn the_files_that_describe_a_quantization_arrive_before_the_config_is_judged() {
    let user = User::new();
    let files = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"];
    user.hub.state().files.extend(files.map(|file| (file.into(), b"{}".into())));
    user.hub.state().files.insert("config.json".into(), br#"{"model_type": "unheard_of"}"#.into());
    user.start(&[]).unwrap_err();
    assert!(files.iter().all(|file| user.has_true_copy(file)) && !user.cached(SHARD).exists());
}

#[test]
fn a_shard_that_holds_only_a_vision_encoder_is_neither_downloaded_nor_missed() {
    let user = User::new();
    let folder = wrapped("llama3", as_on_the_hub);
    let weight_map = serde_json::json!({
        "language_model.model.norm.weight": "text.safetensors",
        "multi_modal_projector.norm.weight": "text.safetensors",
        "vision_tower.patch_conv.weight": "vision.safetensors",
    });
    let weights = fs::read(folder.file("model.safetensors")).unwrap();
    user.hub.state().files.extend([
        ("config.json".into(), fs::read(folder.file("config.json")).unwrap()),
        ("model.safetensors.index.json".into(), serde_json::json!({"weight_map": weight_map}).to_string().into()),
        ("text.safetensors".into(), weights.clone()),
        ("vision.safetensors".into(), weights),
    ]);
    user.start(&[]).unwrap();
    assert!(user.has_true_copy("text.safetensors") && !user.cached("vision.safetensors").exists());
    launch(&mut serve(&[user.cached("").to_str().unwrap(), "--backend", "cpu"])).unwrap();
}

#[test]
fn a_model_that_sees_comes_with_its_processor_and_its_encoders_shard_unless_images_are_off() {
    let user = User::new();
    let mut files = files_in(&hilt_testkit::tiny_model("vision/gemma3"));
    let weights = files.remove("model.safetensors").unwrap();
    let weight_map = serde_json::json!({
        "language_model.model.norm.weight": "text.safetensors",
        "vision_tower.vision_model.post_layernorm.weight": "vision.safetensors",
    });
    files.extend([
        ("model.safetensors.index.json".into(), serde_json::json!({"weight_map": weight_map}).to_string().into()),
        ("text.safetensors".into(), weights.clone()),
        ("vision.safetensors".into(), weights),
    ]);
    user.hub.state().files = files;
    let for_images = ["processor_config.json", "vision.safetensors"];

    launch(&mut user.command(&["org/model", "--limit-mm-per-prompt", "image=0"])).unwrap();
    assert!(for_images.iter().all(|file| !user.cached(file).exists()));
    let log = launch(user.command(&["org/model"]).envs([OFFLINE])).unwrap().log();
    assert!(log.contains("has no image processor"), "{log}");
    user.start(&[]).unwrap();
    assert!(for_images.iter().all(|file| user.has_true_copy(file)));
}

#[test]
fn an_adapter_comes_with_only_its_two_files_and_then_starts_offline() {
    let user = User::new();
    user.hub.state().files = files_in(&hilt_testkit::tiny_model("adapters/q_v"));
    for variables in [&[][..], &[OFFLINE]] {
        launch(user.command(&["--lora-modules", "sql=org/model"]).envs(variables.iter().copied())).unwrap();
    }
    let downloads: Vec<_> = user.hub.take_downloads().into_iter().map(|(file, _)| file).collect();
    assert_eq!(downloads, ["adapter_config.json", "adapter_model.safetensors"]);
}

#[test]
fn an_embedding_model_comes_with_its_modules_and_then_starts_offline() {
    let user = User::new();
    user.hub.state().files = files_in(&hilt_testkit::tiny_model("pooling/bert_dense"));
    for variables in [&[][..], &[OFFLINE]] {
        launch(user.command(&["org/model"]).args(["--backend", "cpu"]).envs(variables.iter().copied())).unwrap();
    }
    for file in ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/model.safetensors"] {
        assert!(user.has_true_copy(file), "{file}");
    }
}

#[test]
fn inspecting_a_model_downloads_only_its_config() {
    let user = User::new();
    assert!(user.inspect("org/model").unwrap().starts_with("org/model loads"));
    assert_eq!(user.hub.take_downloads(), [("config.json".into(), 0)]);
    user.start(&[]).unwrap();

    user.hub.state().files.retain(|name, _| !name.contains("safetensors"));
    assert!(user.inspect("org/model").unwrap_err().contains("no safetensors or GGUF weights"));
}
