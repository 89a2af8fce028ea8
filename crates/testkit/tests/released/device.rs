//! A `Device` from outside, written for the first release, must still serve every architecture of that release.

use std::path::Path;
use std::sync::Arc;

use hilt_executor::kernels::*;
use hilt_executor::{Engine, Executor, check_device};
use hilt_serve::config::Settings;
use hilt_serve::{Backend, Registry};
use hilt_testkit::{TestServer, conformance, settings, tiny_model};

use crate::support::{errors, largest};

const RELEASED_MODELS: [&str; 6] = ["llama3", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss"];

/// It has only what the first release required. Never add a method: every later one must work by its default.
#[derive(Default)]
struct Minimal(Reference);

/// Implements each method by the reference's method of the same name.
macro_rules! by_reference {
    ($(fn $name:ident(&mut self $(, $argument:ident: $kind:ty)*) $(-> $output:ty)?;)*) => {
        $(fn $name(&mut self $(, $argument: $kind)*) $(-> $output)? { self.0.$name($($argument),*) })*
    };
}

impl Device for Minimal {
    const KV_ORDER: &'static str = "minimal";
    type Matrix = <Reference as Device>::Matrix;
    type Vector = <Reference as Device>::Vector;
    type Experts = <Reference as Device>::Experts;
    type Buffer = <Reference as Device>::Buffer;
    type KvCache = <Reference as Device>::KvCache;

    fn describe(&self) -> String {
        "a minimal device".into()
    }

    fn spare_memory(&self) -> Result<Option<usize>, DeviceError> {
        Ok(None)
    }

    fn block_bytes(&self, layout: KvLayout) -> usize {
        self.0.block_bytes(layout)
    }

    by_reference! {
        fn load_matrix(&mut self, source: &MatrixSource<'_>) -> Result<Self::Matrix, DeviceError>;
        fn load_vector(&mut self, values: &[f32]) -> Result<Self::Vector, DeviceError>;
        fn group_experts(
            &mut self, experts: Vec<Expert<Self::Matrix>>, routing: Routing
        ) -> Result<Self::Experts, DeviceError>;
        fn alloc_buffer(&mut self, rows: usize, width: usize) -> Result<Self::Buffer, DeviceError>;
        fn alloc_kv(&mut self, layout: KvLayout) -> Result<Self::KvCache, DeviceError>;
        fn begin(&mut self, batch: Batch);
        fn embed(&mut self, table: &Self::Matrix, out: &mut Self::Buffer);
        fn rope_angles(&mut self, frequencies: &Self::Vector, scale: f32, out: &mut Self::Buffer);
        fn rms_norm(&mut self, x: &Self::Buffer, weight: &Self::Vector, eps: f32, out: &mut Self::Buffer);
        fn linear(&mut self, x: &Self::Buffer, matrix: &Self::Matrix, write: Write, out: &mut Self::Buffer);
        fn mix_experts(
            &mut self, x: &Self::Buffer, scores: &Self::Buffer, experts: &Self::Experts, out: &mut Self::Buffer
        );
        fn qk_norm(&mut self, qkv: &mut Self::Buffer, heads: Heads, weights: &[Self::Vector; 2], eps: f32);
        fn rope_and_store(
            &mut self, qkv: &mut Self::Buffer, angles: &Self::Buffer, kv: &mut Self::KvCache, layer: usize
        );
        fn attention(
            &mut self, qkv: &Self::Buffer, kv: &Self::KvCache, layer: usize,
            options: &AttentionOptions<Self::Vector>, out: &mut Self::Buffer
        );
        fn submit(&mut self, hidden: &Self::Buffer, head: &Self::Matrix);
        fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError>;
        fn read(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, DeviceError>;
        fn export_block(&mut self, kv: &Self::KvCache, block: u32) -> Result<Vec<u8>, DeviceError>;
        fn import_block(&mut self, kv: &mut Self::KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError>;
    }
}

struct MinimalBackend;

impl Backend for MinimalBackend {
    fn name(&self) -> &str {
        "minimal"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        Ok(Arc::new(Engine::start(Minimal::default(), folder, &settings.engine)?))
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
    let (_name, findings) = check_device(&mut Minimal::default(), Dtype::F32).unwrap();
    assert!(!findings.is_empty());
    for finding in findings {
        finding.check().unwrap();
    }
}
