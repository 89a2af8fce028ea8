//! The requests and replies of the routes for embedding models and rerankers.

pub mod embeddings;
pub mod rerank;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::json::Body;
use crate::validate::{require, within};
use crate::{ApiError, ErrorKind};

/// Which end of an input is cut off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum TruncationSide {
    /// Its start.
    Left,
    /// Its end.
    Right,
}

/// The fields that all these routes have.
#[derive(Debug, Default, Deserialize, ToSchema)]
pub struct PoolingOptions {
    /// The served model to use. Any other name means the first that can serve the route, unless the server's names are strict.
    pub model: Option<String>,
    /// Cuts each input to this many tokens, its special tokens included. -1 stands for the model's limit.
    #[schema(minimum = -1)]
    pub truncate_prompt_tokens: Option<i64>,
    /// TEI's way to cut each input to the model's limit.
    pub truncate: Option<bool>,
    /// Which end is cut. TEI's `truncation_direction` means the same. Default `right`.
    #[serde(alias = "truncation_direction")]
    pub truncation_side: Option<TruncationSide>,
    /// From 0 to 1, higher first; default 0.5.
    #[schema(minimum = 0, maximum = 1)]
    pub priority: Option<f32>,
}

impl PoolingOptions {
    fn from_body(body: &Body<'_>) -> Result<Self, ApiError> {
        let options: Self = body.read()?;
        let is_valid = options.truncate_prompt_tokens.is_none_or(|tokens| tokens == -1 || tokens > 0);
        require("truncate_prompt_tokens", is_valid, "must be above 0, or -1 for the model's limit")?;
        within("priority", options.priority, 0.0..=1.0)
            .map_err(|error| ApiError { kind: ErrorKind::Unprocessable, ..error })?;
        Ok(options)
    }

    /// How many tokens an input is cut to, if truncation was asked for. The model's limit applies besides.
    pub fn kept_tokens(&self) -> Option<usize> {
        let given = self.truncate_prompt_tokens.map(|tokens| usize::try_from(tokens).unwrap_or(usize::MAX));
        given.or((self.truncate == Some(true)).then_some(usize::MAX))
    }
}

/// The tokens that a request took.
#[derive(Debug, Serialize, ToSchema)]
pub struct PoolingUsage {
    /// The tokens of all the inputs.
    pub prompt_tokens: usize,
    /// Equal to `prompt_tokens`, since nothing is generated.
    pub total_tokens: usize,
}

impl PoolingUsage {
    /// The usage for inputs with this many tokens in total.
    pub fn new(tokens: usize) -> Self {
        Self { prompt_tokens: tokens, total_tokens: tokens }
    }
}

/// An error as TEI gives it.
#[derive(Debug, Serialize, ToSchema)]
pub struct TeiErrorBody {
    /// The cause, for people.
    pub error: String,
    /// `Validation`, `Overloaded`, `Unhealthy` or `Backend`.
    pub error_type: &'static str,
}

impl From<ApiError> for TeiErrorBody {
    fn from(error: ApiError) -> Self {
        let error_type = match error.kind {
            ErrorKind::Overloaded => "Overloaded",
            ErrorKind::Unavailable => "Unhealthy",
            ErrorKind::Internal => "Backend",
            _ => "Validation",
        };
        Self { error: error.message, error_type }
    }
}
