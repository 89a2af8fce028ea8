//! Probes and the watchdog on the real engine, whose steps the test lets through one at a time.

use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use hilt_executor::{Engine, Executor};
use hilt_serve::config::Settings;
use hilt_serve::{Backend, Registry};
use hilt_testkit::{TestServer, eventually, tiny_model};
use serde_json::json;

use crate::health::PROBE;
use crate::outside_device::OutsideDevice;
use crate::support::{COMPLETIONS, prompt, with_yaml};

/// A CPU whose steps each wait for a message. It panics if there can be no more.
struct GatedBackend(Mutex<Option<Receiver<()>>>);

impl Backend for GatedBackend {
    fn name(&self) -> &str {
        "gated"
    }

    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>> {
        let gate = self.0.lock().unwrap().take().unwrap();
        let device = OutsideDevice::new(move || gate.recv().expect("planted"));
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
