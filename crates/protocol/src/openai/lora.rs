//! trtllm-serve's `lora_request`, and vLLM's routes that load and unload adapters.

use serde::Deserialize;
use utoipa::ToSchema;

use crate::ApiError;
use crate::json::{Body, FromBody};
use crate::validate::{require, require_field};

/// The LoRA adapter to run with, as trtllm-serve names it.
#[derive(Clone, Debug, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LoraRequest {
    /// Without `lora_path`, the name of an adapter that is served.
    pub lora_name: Option<String>,
    /// With `lora_path`, a new number makes the server read the folder again.
    pub lora_int_id: Option<i64>,
    /// A folder on the server, which its operator must have allowed.
    pub lora_path: Option<String>,
    /// Only `hf`.
    pub lora_ckpt_source: Option<String>,
}

impl LoraRequest {
    /// The folder. Clients send an empty one to mean none.
    pub fn path(&self) -> Option<&str> {
        self.lora_path.as_deref().filter(|path| !path.is_empty())
    }

    pub(super) fn validate(&self) -> Result<(), ApiError> {
        let is_peft = self.lora_ckpt_source.as_deref().is_none_or(|source| source == "hf");
        require("lora_request.lora_ckpt_source", is_peft, "only `hf`, which is PEFT's format, is supported")?;
        require_field("lora_request.lora_name", self.lora_name.is_some() || self.path().is_some())
    }
}

/// A request to serve an adapter.
#[derive(Debug, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LoadLoraAdapter {
    /// What requests will give as their `model`.
    pub lora_name: String,
    /// A folder on the server, or a hub id.
    pub lora_path: String,
    /// Whether it may replace an adapter of the same name. Requests that have begun keep the old weights.
    pub load_inplace: Option<bool>,
    /// The served model that it is for. Default: the first that takes adapters.
    pub base_model_name: Option<String>,
}

/// A request to stop serving an adapter.
#[derive(Debug, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct UnloadLoraAdapter {
    /// Its name.
    pub lora_name: String,
}

impl FromBody for LoadLoraAdapter {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        body.read()
    }
}

impl FromBody for UnloadLoraAdapter {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        body.read()
    }
}
