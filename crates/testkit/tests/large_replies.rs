//! What a reply repeats, keeps or leaves unread is bounded in bytes.

use std::time::Duration;

use hilt_serve::Registry;
use hilt_serve::pipeline::{Job, Prompt};
use hilt_testkit::{Step, TestServer, eventually, settings};
use serde_json::json;

use crate::support::{CHAT, COMPLETIONS, RESPONSES, chat, completion, fake_with_yaml};

#[tokio::test]
async fn a_triton_stream_of_a_long_text_has_fewer_events_and_the_same_end() {
    let (server, fake) = TestServer::fake(&[]).await;
    fake.script([Step::Emit(vec![32; 100]), Step::Eos]);
    for (prompt, events) in [("Hi".to_owned(), 101), ("<|endoftext|>".repeat(6000), 21)] {
        let body = json!({"text_input": prompt, "max_tokens": 200});
        let got = server.stream("/v2/models/tensorrt_llm/generate_stream", &body).await.collect().await;
        assert_eq!(got.len(), events);
        assert_eq!(got[events - 1]["text_output"], prompt + &"A".repeat(100));
    }
}

#[tokio::test]
async fn a_silent_responses_stream_does_not_keep_repeating_a_large_request() {
    let mut settings = settings(&[]).unwrap();
    settings.keep_alive = Duration::from_millis(5);
    let (server, fake) = TestServer::fake_with(settings, Registry::builtin()).await;
    fake.script([Step::Hang, Step::Eos]);
    let metadata = json!({"notes": "a".repeat(70_000)});
    let mut stream = server.stream(RESPONSES, &json!({"input": "Hi", "store": false, "metadata": metadata})).await;
    for is_whole in [true, true, false, false] {
        let event = stream.next().await.unwrap();
        assert_eq!(event["response"]["status"], "in_progress");
        assert_eq!(event.to_string().len() > 1000, is_whole);
    }
    fake.resume();
    assert_eq!(stream.collect().await.pop().unwrap()["response"]["metadata"], metadata);
}

#[tokio::test]
async fn choices_that_nobody_reads_are_aborted_and_those_that_are_read_are_not() {
    // A job may leave 256 tokens unread.
    let (server, fake) = fake_with_yaml("limits_config: {max_buffered_mib: 1}").await;
    fake.script([Step::Emit(vec![32; 100]), Step::Hang, Step::Emit(vec![32; 100]), Step::Hang]);
    let mut job = Job::new(vec![Prompt::Tokens(vec![1])]);
    job.choices = 2;

    let mut read = server.state().pipeline.submit(job.clone()).await.unwrap();
    for tokens in [200, 400] {
        while read.usage().completion_tokens < tokens {
            read.next().await.unwrap().unwrap();
        }
        if tokens == 200 {
            fake.resume();
            fake.resume();
        }
    }
    drop(read);
    eventually("the first job is aborted", || server.status().running == 0).await;

    job.choices = 3;
    let unread = server.state().pipeline.submit(job).await.unwrap();
    eventually("the second job is aborted", || server.status().running == 0).await;
    let error = unread.collect().await.unwrap_err();
    assert!(error.message.contains("more than 256 tokens unread"), "{error}");
}

#[tokio::test]
async fn a_reply_that_is_kept_whole_counts_against_the_memory_and_a_chat_stream_does_not() {
    let (server, _) = fake_with_yaml("limits_config: {max_buffered_mib: 1}").await;
    let scored = json!({"logprobs": true, "top_logprobs": 20, "max_tokens": 1200, "ignore_eos": true});
    let response = json!({"input": "Hi", "store": false, "top_logprobs": 20, "max_tokens": 1200, "ignore_eos": true});
    for (path, body) in [(CHAT, chat(scored.clone())), (RESPONSES, response)] {
        let (status, reply) = server.post(path, &body).await;
        assert!(status == 429 && reply.to_string().contains("so large a reply"), "{path}: {status}");
    }
    let events = server.stream(CHAT, &chat(scored)).await.collect().await;
    assert_eq!(events[events.len() - 2]["choices"][0]["finish_reason"], "length");
}

#[tokio::test]
async fn a_bodys_parsed_values_count_against_the_memory() {
    let (server, fake) = fake_with_yaml("limits_config: {max_buffered_mib: 8}").await;
    fake.script([Step::Hang]);
    // Its 60 kB become several megabytes.
    let body = json!({"input": "Hi", "store": false, "stream": true, "metadata": {"a": vec![0; 30_000]}});
    let _held = server.stream(RESPONSES, &body).await;
    let (status, reply) = server.post(RESPONSES, &body).await;
    assert!(status == 429 && reply.to_string().contains("max_buffered_mib"), "{reply}");
    let _small = server.stream(COMPLETIONS, &completion(json!({}))).await;
}
