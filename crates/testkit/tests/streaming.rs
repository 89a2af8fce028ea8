//! Streams: whole characters, stop strings, endings, keep-alives and disconnects.

use std::time::Duration;

use futures_util::future::join_all;
use hilt_executor::Executor;
use hilt_serve::Registry;
use hilt_testkit::{Step, TestServer, eventually, settings};
use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, chat, chunks_of, completion, joined, llama, saying, with};

#[tokio::test]
async fn joined_deltas_equal_the_whole_answer_at_every_length() {
    let reply = "Añ 🦀 ST STOx 日本 STOP after";
    let (server, _) = saying(reply).await;
    for max_tokens in 0..=server.encode(reply).await.len() + 1 {
        for stop in [json!(null), json!(["STOP", "本x"])] {
            let options = json!({"max_tokens": max_tokens, "stop": stop, "stream_options": null});
            for (path, body, whole_at, delta_at) in [
                (CHAT, chat(options.clone()), "/message/content", "/delta/content"),
                (COMPLETIONS, completion(options.clone()), "/text", "/text"),
            ] {
                let whole = server.ok(path, &body).await;
                let body = with(body, json!({"stream_options": {"include_usage": true}}));
                let events = server.stream(path, &body).await.collect().await;
                assert_eq!(joined(&events, 0, delta_at), *whole["choices"][0].pointer(whole_at).unwrap(), "{body}");
                assert_eq!(joined(&events, 0, "/finish_reason"), whole["choices"][0]["finish_reason"], "{body}");
                assert_eq!(events[events.len() - 2]["usage"], whole["usage"], "{body}");
            }
        }
    }
}

#[tokio::test]
async fn characters_arrive_whole_and_an_unfinished_one_is_replaced() {
    let (server, _) = saying("🦀").await;
    assert_eq!(server.encode("🦀").await.len(), 4);
    let events = server.stream(COMPLETIONS, &completion(json!({}))).await.collect().await;
    assert_eq!(chunks_of(&events, 0).map(|choice| &choice["text"]).collect::<Vec<_>>(), ["🦀", ""]);
    assert_eq!(server.ok(COMPLETIONS, &completion(json!({"max_tokens": 3}))).await["choices"][0]["text"], "\u{fffd}");
}

#[tokio::test]
async fn stop_conditions() {
    let (server, _) = saying("one; two; three").await;
    let semicolon = server.encode(";").await[0];
    let first_semicolon = server.encode("one;").await.len();
    for (options, text, stop_reason) in [
        (json!({"stop": "; t"}), "one", json!("; t")),
        (json!({"stop": "; t", "include_stop_str_in_output": true}), "one; t", json!("; t")),
        (json!({"stop": ["three!", ""]}), "one; two; three", json!(null)),
        (json!({"stop": ";", "min_tokens": first_semicolon}), "one; two", json!(";")),
        (json!({"stop_token_ids": [semicolon]}), "one", json!(semicolon)),
    ] {
        let choice = &server.ok(COMPLETIONS, &completion(options.clone())).await["choices"][0];
        assert_eq!((&choice["text"], &choice["stop_reason"]), (&json!(text), &stop_reason), "{options}");
        assert_eq!(choice["finish_reason"], "stop");
    }
}

#[tokio::test]
async fn a_stop_string_ends_the_executors_work() {
    let (server, fake) = TestServer::fake(&[]).await;
    fake.script([Step::Emit(server.encode("a END").await), Step::Hang]);
    assert_eq!(server.ok(COMPLETIONS, &completion(json!({"stop": "END"}))).await["choices"][0]["text"], "a ");
    assert_eq!(fake.status().running, 0);
}

#[tokio::test]
async fn each_choice_finishes_once_and_usage_comes_last_only_if_asked_for() {
    let (server, _) = saying("Hello there").await;
    for (options, has_usage) in
        [(json!(null), false), (json!({"include_usage": false}), false), (json!({"include_usage": true}), true)]
    {
        let mut events = server.stream(CHAT, &chat(json!({"n": 3, "stream_options": options}))).await.collect().await;
        assert_eq!(events.pop().unwrap(), "[DONE]");
        if has_usage {
            let last = events.pop().unwrap();
            assert!(last["choices"] == json!([]) && last["usage"].is_object(), "{last}");
        }
        assert!(events.iter().all(|event| event["usage"].is_null() && event["id"] == events[0]["id"]));
        for index in 0..3 {
            assert_eq!(joined(&events, index, "/delta/role"), "assistant");
            assert_eq!(joined(&events, index, "/finish_reason"), "stop");
            assert_eq!(chunks_of(&events, index).last().unwrap()["finish_reason"], "stop");
        }
    }
}

#[tokio::test]
async fn a_silent_stream_gets_keep_alives() {
    let mut settings = settings(&[]).unwrap();
    settings.keep_alive = Duration::from_millis(5);
    let (server, fake) = TestServer::fake_with(settings, Registry::builtin()).await;
    fake.script([Step::Hang, Step::Emit(server.encode("late").await), Step::Eos]);
    let mut stream = server.stream(COMPLETIONS, &completion(json!({}))).await;
    for _ in 0..2 {
        assert_eq!(stream.next_raw().await.unwrap(), ": keep-alive");
    }
    fake.resume();
    assert_eq!(joined(&stream.collect().await, 0, "/text"), "late");
}

#[tokio::test]
async fn a_disconnect_aborts_every_choice_streamed_or_not() {
    let (server, fake) = TestServer::fake(&[]).await;
    fake.script([Step::Hang]);
    let body = chat(json!({"n": 3}));
    let started = async || eventually("all choices run", || fake.status().running == 3).await;
    let ended = async || eventually("no choice runs", || fake.status().running == 0).await;

    let stream = server.stream(CHAT, &body).await;
    started().await;
    drop(stream);
    ended().await;

    tokio::select! {
        reply = server.post(CHAT, &body) => panic!("a hung request was answered: {reply:?}"),
        () = started() => {}
    }
    ended().await;
}

#[tokio::test]
async fn one_failing_choice_fails_the_request_and_aborts_the_others() {
    let (server, fake) = TestServer::fake(&[]).await;
    fake.script_with(|request| {
        vec![if request.sampling.choice == 1 { Step::Fail("planted".into()) } else { Step::Hang }]
    });
    assert_eq!(server.post(CHAT, &chat(json!({"n": 3}))).await.0, 500);
    eventually("no choice runs", || fake.status().running == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sixty_four_streams_are_the_same_with_one_worker_and_with_four() {
    let run = async |workers: &str| -> Vec<Vec<Value>> {
        let server = llama(&["--num_postprocess_workers", workers]).await;
        let streams = (0..64).map(async |seed: usize| {
            let messages = json!([{"role": "user", "content": "word ".repeat(seed)}]);
            let body = json!({"messages": messages, "seed": seed, "max_tokens": 40, "stop": "e t", "logprobs": true});
            let events = server.stream(CHAT, &body).await.collect().await;
            chunks_of(&events, 0).cloned().collect()
        });
        join_all(streams).await
    };
    let one = run("1").await;
    assert!(one.iter().map(Vec::len).sum::<usize>() > 64 * 10);
    assert_eq!(one, run("4").await);
}
