//! Sampling settings, on a real model.

use std::collections::HashSet;

use hilt_executor::Sampling;
use hilt_testkit::{TestServer, updated};
use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, chat, completion, llama, numbers, saying, with};

async fn tokens(server: &TestServer, options: Value) -> Vec<Vec<u32>> {
    let body = completion(with(json!({"max_tokens": 16, "ignore_eos": true, "detokenize": false}), options));
    let reply = server.ok(COMPLETIONS, &body).await;
    let choices = reply["choices"].as_array().unwrap().iter();
    choices.map(|choice| serde_json::from_value(choice["token_ids"].clone()).unwrap()).collect()
}

#[tokio::test]
async fn every_setting_reaches_the_executor_from_both_routes() {
    let (server, fake) = saying("ok").await;
    let options = json!({
        "temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "repetition_penalty": 1.2,
        "presence_penalty": 0.3, "frequency_penalty": -0.4, "logit_bias": {"5": -2}, "seed": -1,
        "min_tokens": 1, "max_tokens": 9, "stop_token_ids": [3], "cache_salt": "pepper", "priority": 0.75,
    });
    server.ok(CHAT, &chat(options.clone())).await;
    server.ok(COMPLETIONS, &completion(options)).await;
    let sampling = updated!(Sampling {
        temperature: 0.5,
        top_p: 0.9,
        top_k: 7,
        min_p: 0.1,
        repetition_penalty: 1.2,
        presence_penalty: 0.3,
        frequency_penalty: -0.4,
        logit_bias: vec![(5, -2.0)],
        seed: u64::MAX,
        choice: 0,
        ..Sampling::default()
    });
    assert_eq!(fake.requests().len(), 2);
    for request in fake.requests() {
        assert_eq!(request.sampling, sampling);
        assert_eq!((request.min_tokens, request.max_tokens, request.stop_tokens), (1, 9, vec![3, 997, 999]));
        assert_eq!((request.cache_salt.as_deref(), request.priority), (Some("pepper"), 0.75));
    }
}

#[tokio::test]
async fn choices_differ_and_repeat_under_a_seed() {
    let server = llama(&[]).await;
    let choices = tokens(&server, json!({"n": 4, "seed": 7})).await;
    assert_eq!(choices.iter().collect::<HashSet<_>>().len(), 4);
    assert_eq!(tokens(&server, json!({"n": 4, "seed": 7})).await, choices);
    assert_eq!(tokens(&server, json!({"seed": 7})).await[0], choices[0]);
    assert_ne!(tokens(&server, json!({"seed": 8})).await[0], choices[0]);
    assert_ne!(tokens(&server, json!({})).await, tokens(&server, json!({})).await);
}

#[tokio::test]
async fn each_filter_at_its_tightest_is_greedy() {
    let server = llama(&[]).await;
    let greedy = tokens(&server, json!({"temperature": 0})).await;
    for options in [json!({"top_k": 1}), json!({"top_p": 0}), json!({"min_p": 1}), json!({"temperature": 1e-30})] {
        assert_eq!(tokens(&server, options.clone()).await, greedy, "{options}");
    }
}

#[tokio::test]
async fn draws_follow_the_models_distribution() {
    let server = llama(&[]).await;
    let scored = server.ok(COMPLETIONS, &completion(json!({"temperature": 0, "max_tokens": 1, "logprobs": 0}))).await;
    let chance = numbers(&scored["choices"][0]["logprobs"]["token_logprobs"])[0].exp();
    let likeliest = tokens(&server, json!({"temperature": 0, "max_tokens": 1})).await.remove(0);
    let mut hits = 0;
    for seed in 0..8 {
        let draws = tokens(&server, json!({"n": 128, "seed": seed, "max_tokens": 1})).await;
        hits += draws.iter().filter(|draw| **draw == likeliest).count();
    }
    let deviations = (hits as f64 - 1024.0 * chance).abs() / (1024.0 * chance * (1.0 - chance)).sqrt();
    assert!(deviations < 4.0, "{hits} of 1024 draws for a chance of {chance}");
}

#[tokio::test]
async fn biases_penalties_and_min_tokens_steer_the_output() {
    let server = llama(&[]).await;
    let greedy = async |options| tokens(&server, with(json!({"temperature": 0}), options)).await.remove(0);
    assert_eq!(greedy(json!({"logit_bias": {"5": 100}})).await, [5; 16]);
    let first = greedy(json!({})).await[0];
    assert_ne!(greedy(json!({"logit_bias": {first.to_string(): -100}})).await[0], first);

    let count = async |options| {
        let options = with(json!({"logit_bias": {"5": 30}, "max_tokens": 40}), options);
        greedy(options).await.iter().filter(|&&token| token == 5).count()
    };
    assert!(count(json!({"frequency_penalty": 2})).await < count(json!({})).await);

    let eager = greedy(json!({"logit_bias": {"999": 100}, "ignore_eos": false, "min_tokens": 5})).await;
    assert_eq!((eager.len(), eager[5]), (6, 999));
}

#[tokio::test]
async fn logprobs_are_the_models_own_and_finite() {
    let server = llama(&[]).await;
    let first = async |options| {
        let body = chat(with(json!({"logprobs": true, "top_logprobs": 20, "max_tokens": 1}), options));
        server.ok(CHAT, &body).await["choices"][0]["logprobs"]["content"][0].take()
    };
    let plain = first(json!({})).await;
    let forced = first(json!({"top_k": 1, "temperature": 0.1, "logit_bias": {"5": 100}})).await;
    assert_eq!(forced["top_logprobs"], plain["top_logprobs"]);
    assert_eq!(plain["top_logprobs"].as_array().unwrap().iter().filter(|top| top["logprob"].is_f64()).count(), 20);
    assert!(forced["logprob"].as_f64().unwrap() < -1.0, "{forced}");
}
