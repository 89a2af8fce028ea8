//! `--backend auto` on a machine whose GPU it does not use. These pass with or without CUDA in the build.

use hilt_serve::Registry;
use hilt_testkit::{TestServer, settings, tiny_model};
use serde_json::json;

use crate::support::series;

/// A server on a machine that has only these files. No GPU can run `int8`, so even a real one is left idle.
async fn server_on(files: &[(&str, &str)], backend: &str) -> TestServer {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let file = root.path().join(name);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, text).unwrap();
    }
    let model = tiny_model("llama3");
    let mut settings = settings(&[model.to_str().unwrap(), "--backend", backend, "--kv-cache-dtype", "f32"]).unwrap();
    settings.environment.system_root = Some(root.path().into());
    TestServer::start(&settings, &Registry::builtin()).await.unwrap()
}

fn pci_device(vendor: &'static str, class: &'static str) -> [(&'static str, &'static str); 2] {
    [("sys/bus/pci/devices/0000:17:00.0/vendor", vendor), ("sys/bus/pci/devices/0000:17:00.0/class", class)]
}

#[tokio::test]
async fn an_idle_gpu_shows_in_health_and_in_a_metric() {
    let card_with_no_driver = pci_device("0x10de\n", "0x030200\n");
    for files in [&card_with_no_driver[..], &[("dev/nvidia3", "")], &[("usr/lib/wsl/lib/libcuda.so.1", "")]] {
        let server = server_on(files, "auto").await;
        let (status, body) = server.get("/health").await;
        let start = "Degraded: this machine has a GPU, but the model runs on the CPU, since ";
        assert!(status == 200 && body.as_str().unwrap().starts_with(start), "{body}");
        assert_eq!(series(&server, "backend_fallback", r#"to="cpu""#).await, 1.0);
        assert_eq!(series(&server, "backend_fallback", r#"to="ampere""#).await, 0.0);
    }
}

#[tokio::test]
async fn the_cpu_is_no_fallback_where_it_is_asked_for_or_there_is_no_gpu() {
    let mut servers = vec![server_on(&[("dev/nvidia0", "")], "cpu").await];
    // With CUDA in the build, the driver is asked too, and other tests may have made the simulator this process's driver.
    if !cfg!(feature = "cuda") {
        let other_vendor = pci_device("0x8086\n", "0x030000\n");
        let nvidia_bridge = pci_device("0x10de\n", "0x060400\n");
        for files in [&[][..], &other_vendor, &nvidia_bridge, &[("dev/nvidiactl", "")]] {
            servers.push(server_on(files, "auto").await);
        }
    }
    for server in servers {
        assert_eq!(server.get("/health").await, (200, json!("")));
        assert_eq!(series(&server, "backend_fallback", "").await, 0.0);
    }
}
