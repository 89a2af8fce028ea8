//! A `Device` from outside, written for the first release, must still serve every architecture of that release.

use std::path::Path;
use std::sync::Arc;

use hilt_executor::kernels::Dtype;
use hilt_executor::{Engine, Executor, check_device};
use hilt_serve::config::Settings;
use hilt_serve::{Backend, Registry};
use hilt_testkit::{TestServer, conformance, settings, tiny_model};

use crate::outside_device::OutsideDevice;
use crate::support::{errors, largest};

const RELEASED_MODELS: [&str; 6] = ["llama3", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss"];

struct MinimalBackend;

impl Backend for MinimalBackend {
    fn name(&self) -> &str {
        "minimal"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        Ok(Arc::new(Engine::start(OutsideDevice::new(|| {}), folder, &settings.engine)?))
    }
}

fn settings_for(model: &str) -> Settings {
    let folder = tiny_model(model);
    settings(&[folder.to_str().unwrap(), "--backend=minimal", "--kv-cache-dtype=f32", "--max-seq-len=512"]).unwrap()
}

#[tokio::test]
async fn it_matches_transformers_on_every_released_architecture() {
    let registry = Registry::builtin().with_backend(MinimalBackend);
    for model in RELEASED_MODELS {
        let server = TestServer::start(&settings_for(model), &registry).await.unwrap();
        let error = largest(&errors(&server, model).await);
        assert!(error < 0.001, "{model}: {error}");
    }
}

#[tokio::test]
async fn an_engine_on_it_conforms_with_and_without_windowed_layers() {
    for model in ["llama3", "gpt_oss"] {
        let engine = MinimalBackend.start(&tiny_model(model), &settings_for(model)).unwrap();
        conformance::check(engine).await.expect(model);
    }
}

#[test]
fn it_passes_the_check_for_new_devices() {
    let (_name, findings) = check_device(&mut OutsideDevice::new(|| {}), Dtype::F32).unwrap();
    assert!(!findings.is_empty());
    for finding in findings {
        finding.check().unwrap();
    }
}
