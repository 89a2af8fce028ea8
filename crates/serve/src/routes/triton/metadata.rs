//! Health and metadata, in the shapes of the KServe v2 protocol.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use hilt_protocol::triton::TritonErrorBody;
use serde_json::{Value, json};

use crate::http::current_tenant;
use crate::models::Purpose;
use crate::state::AppState;

/// The model's only version.
pub(super) const VERSION: &str = "1";

/// Names, by type. Only the first input is required.
type Tensors = &'static [(&'static str, &'static str)];
const INPUTS: Tensors = &[
    ("STRING", "text_input sampling_param_stop"),
    ("INT32", "sampling_param_max_tokens sampling_param_top_k sampling_param_best_of"),
    ("UINT64", "sampling_param_seed"),
    (
        "FP32",
        "sampling_param_temperature sampling_param_top_p sampling_param_frequency_penalty \
         sampling_param_presence_penalty",
    ),
    (
        "BOOL",
        "streaming stop sampling_param_exclude_input_from_output sampling_param_return_perf_metrics \
         return_finish_reason return_stop_reason return_cumulative_logprob return_num_input_tokens \
         return_num_output_tokens",
    ),
];
const OUTPUTS: Tensors = &[
    ("STRING", "text_output finish_reason stop_reason"),
    ("FP32", "cumulative_logprob kv_cache_hit_rate acceptance_rate"),
    (
        "INT32",
        "kv_cache_reused_block kv_cache_missed_block kv_cache_alloc_new_blocks kv_cache_alloc_total_blocks \
         total_accepted_draft_tokens total_draft_tokens num_input_tokens num_output_tokens",
    ),
    ("INT64", "arrival_time_ns first_scheduled_time_ns first_token_time_ns last_token_time_ns"),
];

/// Each tensor's name, type and length.
fn each(tensors: Tensors) -> impl Iterator<Item = (&'static str, &'static str, i32)> {
    let len = |name: &str| if name == "sampling_param_stop" { -1 } else { 1 };
    tensors.iter().flat_map(move |&(kind, names)| names.split(' ').map(move |name| (name, kind, len(name))))
}

/// Describe the server, as Triton does.
#[utoipa::path(get, path = "/v2", tag = "Triton", responses((status = 200, description = "Its name", body = Object)))]
pub(super) async fn server() -> Json<Value> {
    Json(
        json!({"name": "hilt", "version": env!("CARGO_PKG_VERSION"), "extensions": ["generate", "model_configuration"]}),
    )
}

/// Say whether the engine is alive, as Triton does.
#[utoipa::path(get, path = "/v2/health/live", tag = "Triton", responses(
    (status = 200, description = "It is"), (status = 400, description = "It has died or hung"),
))]
pub(super) async fn live(State(state): State<Arc<AppState>>) -> StatusCode {
    if state.models.total_failure().is_none() { StatusCode::OK } else { StatusCode::BAD_REQUEST }
}

/// Say whether the server can generate, as Triton does.
#[utoipa::path(get, path = "/v2/health/ready", tag = "Triton", responses(
    (status = 200, description = "It can"), (status = 400, description = "It cannot"),
))]
pub(super) async fn ready(State(state): State<Arc<AppState>>) -> StatusCode {
    if state.is_ready() { StatusCode::OK } else { StatusCode::BAD_REQUEST }
}

/// Say whether the model can generate.
#[utoipa::path(get, path = "/v2/models/{name}/ready", tag = "Triton", params(("name" = String, Path, example = "tensorrt_llm")), responses(
    (status = 200, description = "It can"), (status = 400, description = "It cannot"),
    (status = 404, description = "There is no model of that name", body = TritonErrorBody),
))]
pub(super) fn model_ready(state: &AppState, name: Option<&str>) -> StatusCode {
    let is_ready =
        state.models.choose(name, Purpose::Tokens, &current_tenant()).is_ok_and(|model| !model.has_stopped());
    if is_ready && state.is_ready() { StatusCode::OK } else { StatusCode::BAD_REQUEST }
}

/// List the model's inputs and outputs.
#[utoipa::path(get, path = "/v2/models/{name}", tag = "Triton", params(("name" = String, Path, example = "tensorrt_llm")), responses(
    (status = 200, description = "Its metadata", body = Object),
    (status = 404, description = "There is no model of that name", body = TritonErrorBody),
))]
pub(super) fn model(name: &str) -> Json<Value> {
    let tensor = |(name, kind, len): (&str, &str, i32)| json!({"name": name, "datatype": kind.replace("STRING", "BYTES"), "shape": [len]});
    let [inputs, outputs]: [Vec<_>; 2] = [INPUTS, OUTPUTS].map(|tensors| each(tensors).map(tensor).collect());
    Json(json!({"name": name, "versions": [VERSION], "platform": "hilt", "inputs": inputs, "outputs": outputs}))
}

/// Give the model's configuration, as Triton does.
#[utoipa::path(get, path = "/v2/models/{name}/config", tag = "Triton", params(("name" = String, Path, example = "tensorrt_llm")), responses(
    (status = 200, description = "Its configuration", body = Object),
    (status = 404, description = "There is no model of that name", body = TritonErrorBody),
))]
pub(super) fn config(name: &str) -> Json<Value> {
    let tensor = |(name, kind, len)| json!({"name": name, "data_type": format!("TYPE_{kind}"), "dims": [len]});
    let [mut input, output]: [Vec<_>; 2] = [INPUTS, OUTPUTS].map(|tensors| each(tensors).map(tensor).collect());
    for (index, input) in input.iter_mut().enumerate() {
        input["optional"] = (index > 0).into();
    }
    Json(json!({
        "name": name, "backend": "hilt", "max_batch_size": 0, "input": input, "output": output,
        "model_transaction_policy": {"decoupled": true},
    }))
}
