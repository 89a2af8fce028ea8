//! Downloads of GGUF files.

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;

use super::mock::{COMMIT, Fault};
use super::{OFFLINE, User, write};
use crate::command_line::launch;
use crate::gguf::writer::{GgufFile, Tensor};
use crate::support::{CHAT, chat};

const Q4: &str = "tiny-Q4_K_M.gguf";
const Q8: &str = "tiny-Q8_0.gguf";
const PARTS: [&str; 2] = ["BF16/tiny-BF16-00001-of-00002.gguf", "BF16/tiny-BF16-00002-of-00002.gguf"];

fn model(name: &str) -> GgufFile {
    GgufFile::llama("llama3", &[]).with("general.name", name)
}

impl User {
    /// The hub has only GGUF files.
    fn of_gguf_files() -> Self {
        let user = Self::new();
        user.hub.state().files.clear();
        for name in [Q4, Q8, "mmproj-F16.gguf"] {
            user.publish(name, &model(name));
        }
        for (name, part) in model("split").split("BF16/tiny-BF16", 2) {
            user.publish(&name, &part);
        }
        user
    }

    fn publish(&self, name: &str, file: &GgufFile) {
        self.hub.state().files.insert(name.into(), file.to_bytes());
    }

    /// Starts a server and stops it. Gives its log, whether or not it failed.
    fn serve(&self, args: &[&str], variables: &[(&str, &str)]) -> Result<String, String> {
        launch(self.command(args).envs(variables.iter().copied())).map(|server| server.log())
    }

    /// The files whose bytes were asked for, since downloads were last looked at.
    fn downloaded(&self) -> Vec<String> {
        BTreeSet::from_iter(self.hub.take_downloads().into_iter().map(|(file, _)| file)).into_iter().collect()
    }
}

#[tokio::test]
async fn a_tag_downloads_one_model_which_then_starts_offline() {
    let user = User::of_gguf_files();
    let log = user.serve(&["org/model:q8_0"], &[OFFLINE]).unwrap_err();
    assert!(log.contains("a GGUF file for `q8_0` is not in the cache"), "{log}");

    let server = launch(&mut user.command(&["org/model:q8_0"])).unwrap();
    let reply: serde_json::Value = server.post(CHAT, &chat(json!({}))).send().await.unwrap().json().await.unwrap();
    assert_eq!(reply["model"], "org/model:q8_0");
    assert_eq!(user.downloaded(), [Q8]);
    user.serve(&["org/model:BF16"], &[]).unwrap();
    assert_eq!(user.downloaded(), PARTS);
    assert!([Q8, PARTS[0], PARTS[1]].iter().all(|file| user.has_true_copy(file)));
    assert_eq!(fs::read_to_string(user.cache("models--org--model/refs/main")).unwrap(), COMMIT);

    user.serve(&["org/model:BF16"], &[]).unwrap();
    user.serve(&["org/model:BF16"], &[OFFLINE]).unwrap();
    assert!(user.downloaded().is_empty());
    let log = user.serve(&["org/model:Q4_K_M"], &[OFFLINE]).unwrap_err();
    assert!(log.contains("the cache has: BF16, Q8_0"), "{log}");
    user.hub.state().is_down = true;
    let log = user.serve(&["org/model:BF16"], &[]).unwrap();
    assert!(log.contains("may not be current") && !log.contains("trying again"), "{log}");
}

#[test]
fn a_tag_that_is_not_there_lists_those_that_are() {
    let user = User::of_gguf_files();
    for id in ["org/model:F16", "org/model:Q4_K"] {
        let log = user.serve(&[id], &[]).unwrap_err();
        assert!(log.contains("the repository has: BF16, Q4_K_M, Q8_0"), "{log}");
    }
    user.hub.state().files.remove(PARTS[1]);
    assert!(user.serve(&["org/model:BF16"], &[]).unwrap_err().contains(&format!("{} was not found", PARTS[1])));
    assert!(user.downloaded().is_empty());
    assert!(User::new().serve(&["org/model:Q8_0"], &[]).unwrap_err().contains("the repository has no GGUF model"));
}

#[test]
fn without_a_tag_safetensors_come_first_and_then_the_default_quantization() {
    let whole_config = fs::read(hilt_testkit::tiny_model("llama3").join("config.json")).unwrap();
    for config in [None, Some(br#"{"model_type": "unheard_of"}"#.to_vec()), Some(whole_config)] {
        let user = User::of_gguf_files();
        user.hub.state().files.extend(config.map(|bytes| ("config.json".into(), bytes)));
        let log = user.serve(&["org/model"], &[]).unwrap();
        assert!(log.contains(&format!("using {Q4}")) && log.contains("BF16, Q4_K_M, Q8_0"), "{log}");
        assert!(user.has_true_copy(Q4) && !user.cached(Q8).exists());
        user.start(&[OFFLINE]).unwrap();
        user.hub.state().is_down = true;
        assert!(!user.serve(&["org/model"], &[]).unwrap().contains("trying again"));
    }

    let user = User::new();
    user.publish(Q4, &model(Q4));
    user.serve(&["org/model:Q4_K_M"], &[]).unwrap();
    assert_eq!(user.downloaded(), [Q4]);
    user.start(&[]).unwrap();
    assert!(user.downloaded().contains(&super::SHARD.to_owned()));
}

#[test]
fn a_tokenizer_or_a_header_that_cannot_be_served_is_refused_before_the_download() {
    let user = User::of_gguf_files();
    // The header takes several reads.
    let file = model(&"long ".repeat(700_000)).with("tokenizer.ggml.pre", "chameleon");
    user.publish(Q8, &file);
    let log = user.serve(&["org/model:Q8_0"], &[]).unwrap_err();
    assert!(log.contains(&format!("hub: {Q8}: tokenizer.ggml.pre is `chameleon`")), "{log}");
    assert!(!user.cache("models--org--model/blobs").exists());

    let (name, mut second) = model("split").split("BF16/tiny-BF16", 2).remove(1);
    second.tensors[0].type_id = 999;
    user.publish(&name, &second);
    let log = user.serve(&["org/model:BF16"], &[]).unwrap_err();
    assert!(log.contains(PARTS[1]) && log.contains("the unknown id 999"), "{log}");
    assert!(!user.blob(PARTS[0]).exists());
}

#[test]
fn a_files_own_tokenizer_is_not_judged_if_another_is_given() {
    let user = User::of_gguf_files();
    user.publish(Q8, &model(Q8).with("tokenizer.ggml.pre", "chameleon"));
    let tokenizer = hilt_testkit::tiny_model("llama3");
    // The fake backend would need the file's tokenizer for its replies.
    let mut command = user.command(&["org/model:Q8_0", "--tokenizer", tokenizer.to_str().unwrap()]);
    launch(command.args(["--backend", "cpu"])).unwrap();
}

#[test]
fn an_unsupported_architecture_or_tensor_type_is_refused_before_the_download() {
    let mut with_tq2_0 = model(Q8);
    let last = with_tq2_0.tensors.last_mut().unwrap();
    last.shape = vec![64, 256];
    last.type_id = 35;
    for (file, expected) in [(model(Q8).with("general.architecture", "rwkv7"), "rwkv7"), (with_tq2_0, "TQ2_0")] {
        let user = User::of_gguf_files();
        user.publish(Q8, &file);
        let log = user.serve(&["org/model:Q8_0"], &[]).unwrap_err();
        assert!(log.contains(expected) && !user.blob(Q8).exists(), "{log}");
    }
}

#[test]
fn rope_factors_far_into_a_file_are_fetched_for_the_check() {
    let user = User::of_gguf_files();
    let mut file = model(Q8).with_tensor(Tensor::ones("rope_freqs.weight", &[32]));
    // The gap that this leaves between two tensors is more than the first read.
    file.tensors[0].data.resize(8 << 20, 0);
    user.publish(Q8, &file);
    user.serve(&["org/model:Q8_0"], &[]).unwrap();
    assert_eq!(user.offsets(Q8), [0, file.to_bytes().len() - 128, 0]);
}

#[test]
fn a_download_resumes_is_checked_and_heals() {
    let user = User::of_gguf_files();
    // The first two answers go to the check of the header, which a corrupt last byte does not disturb.
    user.hub.fail("GET", Q8, &[Fault::Page(503), Fault::Corrupt, Fault::Cut(1000), Fault::Corrupt]);
    user.serve(&["org/model:Q8_0"], &[]).unwrap();
    assert_eq!(user.offsets(Q8), [0, 0, 0, 1000, 0]);
    assert!(user.has_true_copy(Q8));

    fs::File::options().write(true).open(user.blob(Q8)).unwrap().set_len(100_000).unwrap();
    assert!(user.serve(&["org/model:Q8_0"], &[OFFLINE]).unwrap_err().contains("is damaged"));
    user.serve(&["org/model:Q8_0"], &[]).unwrap();
    assert!(user.has_true_copy(Q8) && !user.blob(Q8).with_added_extension("damaged").exists());
}

#[test]
fn a_revision_is_followed_and_a_failed_update_leaves_the_old_commit_in_use() {
    let user = User::of_gguf_files();
    let args = ["org/model:Q8_0", "--revision", "refs/pr/1"];
    user.serve(&args, &[]).unwrap();
    assert_eq!(user.hub.state().requests[0].path, "/api/models/org/model/revision/refs%2Fpr%2F1");

    let next_commit = COMMIT.replace('0', "f");
    user.hub.state().commit = next_commit.clone();
    // A file in the way of the new snapshot stands for a cache that is read-only.
    let obstacle = user.cache(&format!("models--org--model/snapshots/{next_commit}"));
    write(&obstacle, "");
    assert!(user.serve(&args, &[]).unwrap().contains("may not be current"));
    fs::remove_file(obstacle).unwrap();
    user.serve(&args, &[]).unwrap();
    assert_eq!(fs::read_to_string(user.cache("models--org--model/refs/refs/pr/1")).unwrap(), next_commit);
}

#[test]
fn inspecting_a_model_reads_its_header_and_caches_nothing() {
    let user = User::of_gguf_files();
    for model in ["org/model", "org/model:Q8_0", "org/model:BF16"] {
        assert!(user.inspect(model).unwrap().contains("KV for each token"), "{model}");
    }
    assert!([Q4, Q8, PARTS[0]].iter().all(|file| !user.blob(file).exists()));
    assert!(user.inspect("org/model:Q2_K").unwrap_err().contains("Q8_0"));
}
