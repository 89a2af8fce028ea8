//! Probes and the watchdog on the real engine, whose steps the test lets through one at a time.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use hilt_executor::kernels::*;
use hilt_executor::{Engine, Executor};
use hilt_serve::config::Settings;
use hilt_serve::{Backend, Registry};
use hilt_testkit::{TestServer, eventually, tiny_model};
use serde_json::json;

use crate::health::PROBE;
use crate::support::{COMPLETIONS, prompt, with_yaml};

/// A CPU whose steps each wait for a message. It panics if there can be no more.
struct Gated(Cpu, Receiver<()>);

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $output:ty)?;)*) => {
        $(fn $name(&mut self, $($argument: $kind),*) $(-> $output)? { self.0.$name($($argument),*) })*
    };
}

impl Device for Gated {
    const KV_ORDER: &'static str = Cpu::KV_ORDER;
    type Matrix = <Cpu as Device>::Matrix;
    type Vector = <Cpu as Device>::Vector;
    type Experts = <Cpu as Device>::Experts;
    type Buffer = <Cpu as Device>::Buffer;
    type KvCache = <Cpu as Device>::KvCache;

    fn describe(&self) -> String {
        self.0.describe()
    }

    fn spare_memory(&self) -> Result<Option<usize>, DeviceError> {
        self.0.spare_memory()
    }

    fn block_bytes(&self, layout: KvLayout) -> usize {
        self.0.block_bytes(layout)
    }

    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        self.1.recv().expect("planted");
        self.0.wait()
    }

    forward! {
        fn load_matrix(source: &MatrixSource<'_>) -> Result<Self::Matrix, DeviceError>;
        fn load_vector(values: &[f32]) -> Result<Self::Vector, DeviceError>;
        fn group_experts(experts: Vec<Expert<Self::Matrix>>, routing: Routing) -> Result<Self::Experts, DeviceError>;
        fn alloc_buffer(rows: usize, width: usize) -> Result<Self::Buffer, DeviceError>;
        fn alloc_kv(layout: KvLayout) -> Result<Self::KvCache, DeviceError>;
        fn reserve(limits: StepLimits) -> Result<(), DeviceError>;
        fn begin(batch: Batch);
        fn embed(table: &Self::Matrix, out: &mut Self::Buffer);
        fn rope_angles(frequencies: &Self::Vector, scale: f32, out: &mut Self::Buffer);
        fn rms_norm(x: &Self::Buffer, weight: &Self::Vector, eps: f32, out: &mut Self::Buffer);
        fn linear(x: &Self::Buffer, matrix: &Self::Matrix, write: Write, out: &mut Self::Buffer);
        fn mix_experts(x: &Self::Buffer, scores: &Self::Buffer, experts: &Self::Experts, out: &mut Self::Buffer);
        fn qk_norm(qkv: &mut Self::Buffer, heads: Heads, weights: &[Self::Vector; 2], eps: f32);
        fn rope_and_store(qkv: &mut Self::Buffer, angles: &Self::Buffer, kv: &mut Self::KvCache, layer: usize);
        fn attention(
            qkv: &Self::Buffer, kv: &Self::KvCache, layer: usize, options: &AttentionOptions<Self::Vector>,
            out: &mut Self::Buffer
        );
        fn submit(hidden: &Self::Buffer, head: &Self::Matrix);
        fn read(buffer: &Self::Buffer) -> Result<Vec<f32>, DeviceError>;
        fn export_block(kv: &Self::KvCache, block: u32) -> Result<Vec<u8>, DeviceError>;
        fn import_block(kv: &mut Self::KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError>;
    }
}

struct GatedBackend(Mutex<Option<Receiver<()>>>);

impl Backend for GatedBackend {
    fn name(&self) -> &str {
        "gated"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        let device = Gated(Cpu::new(Isa::available()[0], NonZeroUsize::MIN)?, self.0.lock().unwrap().take().unwrap());
        Ok(Arc::new(Engine::start(device, folder, &settings.engine)?))
    }
}

async fn gated(yaml: &str) -> (TestServer, Sender<()>) {
    let (gate, steps) = mpsc::channel();
    let settings = with_yaml(yaml, &[tiny_model("llama3").to_str().unwrap(), "--backend", "gated"]).unwrap();
    let registry = Registry::builtin().with_backend(GatedBackend(Mutex::new(Some(steps))));
    (TestServer::start(&settings, &registry).await.unwrap(), gate)
}

#[tokio::test]
async fn a_probe_takes_two_steps_with_every_slot_and_block_taken_and_a_full_queue() {
    let (server, gate) = gated("max_batch_size: 1\nmax_num_tokens: 32\nkv_cache_config: {max_tokens: 64}").await;
    let prompts: Vec<_> = (0..20).map(|seed| prompt(seed, 40)).collect();
    let _crowd = server.stream(COMPLETIONS, &json!({"prompt": prompts, "ignore_eos": true})).await;
    gate.send(()).unwrap();
    eventually("the second step has the whole pool", || server.status().kv_blocks_used == 2).await;

    let two_steps = async {
        eventually("the probe has arrived", || server.status().waiting == 20).await;
        assert_eq!(server.get("/health").await.0, 200);
        (0..2).for_each(|_| gate.send(()).unwrap());
    };
    assert_eq!(tokio::join!(server.get(PROBE), two_steps).0.0, 200);
    let status = server.status();
    assert_eq!((status.steps, status.running, status.waiting, status.preemptions), (3, 1, 19, 0));
}

#[tokio::test]
async fn a_stall_fails_running_and_waiting_requests_and_ends_the_server() {
    let (mut server, _gate) = gated("max_batch_size: 1\nhealth_config: {stall_timeout_s: 0.5, exit_grace_s: 2}").await;
    let body = json!({"prompt": [1], "n": 3});
    let (status, reply) = server.post(COMPLETIONS, &body).await;
    assert!(status == 500 && reply.to_string().contains("finished no step"), "{reply}");
    assert_eq!((server.get("/health").await.0, server.get(PROBE).await.0), (503, 500));
    assert!(server.exit().await.is_err());
}

#[tokio::test]
async fn so_does_a_panic() {
    let (mut server, gate) = gated("max_batch_size: 1\nhealth_config: {exit_grace_s: 2}").await;
    drop(gate);
    let (status, reply) = server.post(COMPLETIONS, &json!({"prompt": [1], "n": 3})).await;
    assert!(status == 500 && reply.to_string().contains("the engine panicked: planted"), "{reply}");
    assert_eq!(server.get("/health").await.0, 503);
    assert!(server.exit().await.unwrap_err().to_string().contains("panicked"));
}
