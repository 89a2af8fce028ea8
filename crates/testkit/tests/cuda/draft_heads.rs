//! MTP and Eagle3 heads.

use fastrand::Rng;
use futures_util::future::join_all;
use hilt_executor::{Engine, EngineConfig, FinishReason, Request};
use hilt_testkit::conformance::Outcome;
use hilt_testkit::updated;

use super::{GPU_FLAGS, gpu};
use crate::draft_heads::{acceptance_of_perfect_heads, fixed, models_and_heads, random_request};

#[tokio::test]
async fn a_head_that_is_built_to_predict_the_model_is_nearly_always_right() {
    hilt_cuda_sim::install().unwrap();
    // The head rounds to bf16 once more than the model does, so a near tie may go the other way.
    let [mtp, eagle3] = acceptance_of_perfect_heads(&GPU_FLAGS).await;
    assert!(mtp > 0.7 && eagle3 == 1.0, "{mtp} and {eagle3}");
}

#[tokio::test]
async fn every_kind_of_head_drafts_in_a_batch() {
    for (model, head) in models_and_heads(3) {
        let config = updated!(EngineConfig {
            max_seq_len: Some(128),
            kv_max_tokens: Some(512),
            max_num_tokens: 100,
            max_batch_size: 4,
            draft_head: fixed(head),
            ..EngineConfig::for_gpu()
        });
        let engine = Engine::start(gpu(), &model, &config).unwrap();
        let rng = &mut Rng::with_seed(3);
        let requests = [(); 3].map(|()| updated!(Request { max_tokens: 12, ..random_request(rng) }));
        let mut accepted = 0;
        for outcome in join_all(requests.map(|request| Outcome::of(&engine, request))).await {
            let outcome = outcome.unwrap();
            assert_eq!(outcome.reason, FinishReason::Length);
            accepted += outcome.metrics.drafts.totals().1;
        }
        assert!(accepted > 0, "{config:?}");
    }
}
