//! The engine's steps, as the JSON that trtllm-serve's `/metrics` gives.

use chrono::{DateTime, Local};
use hilt_executor::Iteration;
use serde_json::{Value, json};

use super::engine_metrics::resident_bytes;

pub(crate) fn to_json(iterations: &[Iteration]) -> Vec<Value> {
    let resident = resident_bytes();
    let entry = |Iteration { at, status }: &Iteration| {
        let step = status.last_step;
        json!({
            "iter": status.steps,
            "timestamp": DateTime::<Local>::from(*at).format("%m-%d-%Y %H:%M:%S%.6f").to_string(),
            "iterLatencyMS": step.latency.as_secs_f64() * 1e3,
            "gpuMemUsage": status.device_memory,
            "cpuMemUsage": resident,
            "numActiveRequests": status.running,
            "numQueuedRequests": status.waiting,
            "maxNumActiveRequests": status.max_batch_size,
            "kvCacheStats": {
                "maxNumBlocks": status.kv_blocks_total,
                "freeNumBlocks": status.kv_blocks_free(),
                "usedNumBlocks": status.kv_blocks_used,
                "tokensPerBlock": status.tokens_per_block,
                "allocNewBlocks": status.kv.new,
                "allocTotalBlocks": status.kv.allocated,
                "reusedBlocks": status.kv.reused,
                "missedBlocks": status.kv.missed,
                "cacheHitRate": status.kv.hit_rate(),
            },
            "inflightBatchingStats": {
                "numContextRequests": step.prefilling,
                "numCtxTokens": step.prefill_tokens,
                "numGenRequests": step.decoding,
                "numPausedRequests": status.paused,
                "numScheduledRequests": step.prefilling + step.decoding,
            },
        })
    };
    iterations.iter().map(entry).collect()
}
