//! Probes and the watchdog, on a scripted executor.

use std::sync::{Arc, Barrier};

use futures_util::FutureExt;
use futures_util::future::join_all;
use hilt_executor::Class;
use hilt_testkit::{Step, TestServer, eventually};
use serde_json::json;

use crate::support::{CHAT, chat, fake_with_yaml, series};

pub(crate) const PROBE: &str = "/health_generate";

#[tokio::test]
async fn callers_share_the_probe_under_way_and_never_one_that_has_ended() {
    let (server, fake) = TestServer::fake(&[]).await;
    fake.script([Step::Hang]);
    let release = async {
        eventually("the probe has started", || fake.requests().len() == 1).await;
        // All of this is on one thread, so these round trips let the other callers in.
        for _ in 0..20 {
            server.get("/health").await;
        }
        fake.resume();
    };
    let (answers, ()) = tokio::join!(join_all((0..8).map(|_| server.get(PROBE))), release);
    assert!(answers.iter().all(|answer| *answer == (200, json!("Generation health check OK"))), "{answers:?}");
    assert_eq!(fake.requests().len(), 1);

    fake.script([Step::Fail("no more".into())]);
    assert_eq!(server.get(PROBE).await.0, 500);
    assert_eq!(fake.requests().len(), 2);
}

#[tokio::test]
async fn a_probe_that_times_out_or_is_given_up_leaves_nothing_behind() {
    let (server, fake) = fake_with_yaml("health_config: {probe_timeout_s: 0.05}").await;
    fake.script([Step::Hang]);
    assert_eq!(server.get(PROBE).await, (500, json!("Generation health check failed: no token after 0.05 seconds")));
    eventually("it is aborted", || server.status().running == 0).await;

    let (server, fake) = fake_with_yaml("health_config: {probe_timeout_s: 1000, stall_timeout_s: 1000}").await;
    fake.script([Step::Hang]);
    tokio::select! {
        answer = server.get(PROBE) => panic!("{answer:?}"),
        () = eventually("it is running", || server.status().running == 1) => {}
    }
    eventually("it is aborted", || server.status().running == 0).await;
}

#[tokio::test]
async fn a_probe_does_not_wait_for_the_text_workers() {
    let (server, _) = TestServer::fake(&["--num-postprocess-workers", "1"]).await;
    let barrier = Arc::new(Barrier::new(2));
    let held = Arc::clone(&barrier);
    let mut busy = Box::pin(server.state().pipeline.offload(move || _ = (held.wait(), held.wait())));
    assert!((&mut busy).now_or_never().is_none());
    barrier.wait();
    assert_eq!(server.get(PROBE).await.0, 200);
    barrier.wait();
}

#[tokio::test]
async fn probes_stay_out_of_the_request_metrics() {
    let folder = tempfile::tempdir().unwrap();
    let (server, fake) = fake_with_yaml(&format!("perf_metrics_output_dir: {}", folder.path().display())).await;
    assert_eq!(server.get(PROBE).await.0, 200);
    fake.script([Step::Fail("planted".into())]);
    assert_eq!(server.get(PROBE).await.0, 500);
    for name in ["request_success_total", "request_error_total", "prompt_tokens_total", "generation_tokens_total"] {
        assert_eq!(series(&server, name, "").await, 0.0, "{name}");
    }
    fake.script([]);
    server.ok(CHAT, &chat(json!({"max_tokens": 1}))).await;
    assert_eq!(crate::metrics::records(folder.path(), 1).await[0]["request_id"], 1);
}

#[tokio::test]
async fn a_hang_fails_what_waits_and_turns_health_red() {
    let (server, fake) = fake_with_yaml("health_config: {stall_timeout_s: 1, exit_grace_s: 1000}").await;
    fake.script([Step::Hang]);
    let body = chat(json!({}));
    let stream = server.stream(CHAT, &body).await;
    let ((status, reply), events, probe) = tokio::join!(server.post(CHAT, &body), stream.collect(), server.get(PROBE));
    let cause = "the engine has stopped: it has work, and has finished no step in 1 seconds";
    assert_eq!((status, &reply["error"]["message"], probe.0), (500, &json!(cause), 500));
    assert_eq!(events[events.len() - 2], reply);

    // It stays red once the work has gone, and takes no more.
    eventually("the requests are aborted", || server.status().running == 0).await;
    assert_eq!((server.get("/health").await.0, server.get("/v2/health/ready").await.0), (503, 400));
    let asked = fake.requests().len();
    assert_eq!((server.post(CHAT, &body).await.0, fake.requests().len()), (500, asked));
    assert_eq!(series(&server, "request_error_total", r#"http_code="500""#).await, 3.0);
}

#[tokio::test]
async fn a_hung_or_dead_executor_ends_the_server_with_an_error() {
    let yaml = "health_config: {stall_timeout_s: 0.05, exit_grace_s: 0.05}";
    let (mut server, fake) = fake_with_yaml(yaml).await;
    fake.script([Step::Hang]);
    let _waiting = server.stream(CHAT, &chat(json!({}))).await;
    assert!(server.exit().await.unwrap_err().to_string().contains("finished no step"));

    let (mut server, fake) = fake_with_yaml(yaml).await;
    fake.die("out of memory");
    assert_eq!(server.exit().await.unwrap_err().to_string(), "the engine has stopped: out of memory");
}

#[tokio::test]
async fn neither_idleness_nor_one_stuck_request_among_steps_is_a_hang() {
    let (server, fake) = fake_with_yaml("health_config: {stall_timeout_s: 1}").await;
    tokio::time::sleep(std::time::Duration::from_millis(1600)).await;
    fake.script_with(|request| if request.class == Class::Probe { vec![] } else { vec![Step::Hang] });
    let _stuck = server.stream(CHAT, &chat(json!({}))).await;
    for _ in 0..40 {
        assert_eq!((server.get(PROBE).await.0, server.get("/health").await.0), (200, 200));
        tokio::time::sleep(std::time::Duration::from_millis(40)).await;
    }
}
