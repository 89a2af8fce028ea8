//! The request fields for disaggregated serving, with which a router has one worker prefill a prompt and another decode
//! it. Both trtllm-serve's and vLLM's forms are supported.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

/// trtllm-serve's. Other fields are ignored.
#[derive(Debug, Deserialize, ToSchema)]
pub struct DisaggregatedParams {
    /// Which half of the work to do.
    pub request_type: Option<RequestType>,
    /// Names the request in both halves.
    pub disagg_request_id: Option<u64>,
    /// For `generation_only`: as the context worker gave it.
    pub encoded_opaque_state: Option<String>,
}

/// A half of the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RequestType {
    /// Prefill, and keep the KV.
    ContextOnly,
    /// Fetch the KV, and continue.
    GenerationOnly,
    /// Both, as without these fields.
    ContextAndGeneration,
}

/// vLLM's. Other fields are ignored.
#[derive(Debug, Deserialize, ToSchema)]
pub struct KvTransferParams {
    /// Prefill, and keep the KV.
    pub do_remote_decode: Option<bool>,
    /// Fetch the KV, and continue.
    pub do_remote_prefill: Option<bool>,
    /// With `do_remote_prefill`: as the context worker gave it.
    pub encoded_opaque_state: Option<String>,
}

/// The half of a disaggregated request, prefill or decode, that this worker is asked to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handoff {
    /// The request field that specified the hand-off.
    pub field: HandoffField,
    /// The ticket that the context worker signed. `None` requests the context (prefill) half.
    pub ticket: Option<String>,
    /// The router's name for the request, if it has one.
    pub request_id: Option<u64>,
}

/// The request field that carries a hand-off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandoffField {
    /// `disaggregated_params`.
    Disaggregated,
    /// `kv_transfer_params`.
    KvTransfer,
}

impl HandoffField {
    /// The field's name in a request.
    pub fn name(self) -> &'static str {
        match self {
            Self::Disaggregated => "disaggregated_params",
            Self::KvTransfer => "kv_transfer_params",
        }
    }
}

/// What a context worker adds to its reply, for the router to pass on.
#[derive(Clone, Debug)]
pub struct Offer {
    /// The hand-off that the request asked for.
    pub handoff: Handoff,
    /// The context worker's name for the request.
    pub id: u64,
    /// The signed ticket. A generation worker relies on nothing else.
    pub ticket: String,
    /// The prompt.
    pub prompt: Vec<u32>,
    /// The tokens that were sampled after the prompt.
    pub first_tokens: Vec<u32>,
}

impl Offer {
    /// Adds the offer to each of the reply's choices, or to the top level of the reply if the hand-off field or the API
    /// requires that.
    pub fn add_to(&self, reply: &mut serde_json::Map<String, Value>) {
        let Self { handoff: Handoff { field, request_id, .. }, id, ticket, prompt, first_tokens } = self;
        if *field == HandoffField::KvTransfer {
            let params = json!({"do_remote_prefill": true, "do_remote_decode": false, "encoded_opaque_state": ticket});
            reply.insert(field.name().into(), params);
            return;
        }
        let params = json!({
            "request_type": "context_only", "ctx_request_id": id, "disagg_request_id": request_id,
            "first_gen_tokens": first_tokens, "encoded_opaque_state": ticket,
        });
        match reply.get_mut("choices").and_then(Value::as_array_mut) {
            Some(choices) => {
                for choice in choices {
                    choice[field.name()] = params.clone();
                }
            }
            None => _ = reply.insert(field.name().into(), params),
        }
        reply.insert("prompt_token_ids".into(), prompt.clone().into());
    }
}
