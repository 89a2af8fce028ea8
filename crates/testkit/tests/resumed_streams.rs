//! Resuming the stream of a background response.

use hilt_testkit::{EventStream, Step, TestServer};
use reqwest::Method;
use serde_json::{Value, json};

use crate::database::{Database, on_both};
use crate::stored_responses::path;
use crate::support::RESPONSES;

on_both!(
    any_replica_gives_the_events_after_any_other,
    a_stream_goes_on_with_later_numbers_when_its_server_has_died,
    the_stream_of_a_cancelled_response_ends,
);

async fn resume(server: &TestServer, response: &Value, starting_after: Option<usize>) -> EventStream {
    let after = starting_after.map(|number| format!("&starting_after={number}")).unwrap_or_default();
    server.request(Method::GET, &format!("{}?stream=true{after}", path(response))).send().await.unwrap().into()
}

/// Starts a background stream, and gives its events up to its first text, after which the model hangs.
async fn start_and_leave(server: &TestServer) -> Vec<Value> {
    let mut stream =
        server.stream(RESPONSES, &json!({"input": "Hi", "background": true, "max_output_tokens": 20})).await;
    let mut events = Vec::new();
    while events.last().is_none_or(|event: &Value| event["type"] != "response.output_text.delta") {
        events.push(stream.next().await.unwrap());
    }
    events
}

fn is_numbered(events: &[Value]) -> bool {
    events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index)
}

async fn any_replica_gives_the_events_after_any_other(database: Database) {
    let (server, fake) = database.serve("", &[]).await;
    let (other, _) = database.serve("", &[]).await;
    fake.script([
        Step::Emit(server.encode("A").await),
        Step::Hang,
        Step::Emit(server.encode(" b\nc").await),
        Step::Eos,
    ]);
    let mut events = start_and_leave(&server).await;
    let response = events[0]["response"].clone();
    let rest = resume(&other, &response, Some(events.len() - 1)).await;
    fake.resume();
    events.extend(rest.collect().await);

    assert!(is_numbered(&events), "{events:#?}");
    assert_eq!(events.iter().filter_map(|event| event["delta"].as_str()).collect::<String>(), "A b\nc");
    assert_eq!(events.last().unwrap()["response"], other.get(&path(&response)).await.1);
    assert_eq!(resume(&other, &response, None).await.collect().await, events);
    for seen in 0..events.len() + 1 {
        assert_eq!(
            resume(&server, &response, Some(seen)).await.collect().await,
            events.get(seen + 1..).unwrap_or_default()
        );
    }

    crate::tenants::Client::of(&server).delete(&path(&response)).await;
    assert_eq!(
        database.number("SELECT (SELECT COUNT(*) FROM response_events) + SUM(size) FROM conversations").await,
        0
    );
    assert_eq!(server.get(&format!("{}?stream=true", path(&response))).await.0, 404);
}

async fn a_stream_goes_on_with_later_numbers_when_its_server_has_died(database: Database) {
    let (doomed, fake) = database.serve("lease_s: 0.5", &[]).await;
    fake.script([Step::Emit(doomed.encode("A").await), Step::Hang]);
    let mut events = start_and_leave(&doomed).await;
    drop(doomed);

    let (server, _) = database.serve("lease_s: 0.5", &[]).await;
    let seen = events.len();
    events.extend(resume(&server, &events[0]["response"], Some(seen - 1)).await.collect().await);
    assert!(is_numbered(&events), "{events:#?}");
    assert_eq!(events[seen]["type"], "response.created", "the response starts again");
    assert_eq!(events.last().unwrap()["type"], "response.incomplete");
}

async fn the_stream_of_a_cancelled_response_ends(database: Database) {
    let (server, _) = database.serve("", &["--served-model-name", "other"]).await;
    for is_alive in [true, false] {
        let (runner, fake) = database.serve("", &[]).await;
        fake.script([Step::Emit(runner.encode("A").await), Step::Hang]);
        let response = start_and_leave(&runner).await[0]["response"].take();
        let _runner = is_alive.then_some(runner);
        let stream = resume(&server, &response, None).await;
        server.ok(&format!("{}/cancel", path(&response)), &json!({})).await;
        let events = stream.collect().await;
        assert!(is_numbered(&events) && events.last().unwrap()["response"]["status"] == "cancelled", "{events:#?}");
    }
}
