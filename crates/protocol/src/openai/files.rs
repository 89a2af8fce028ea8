//! `/v1/files`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::ApiError;
use crate::validate::{require, within};

/// The purpose of a file of requests.
pub const BATCH: &str = "batch";
/// The purpose of a file of results.
pub const BATCH_OUTPUT: &str = "batch_output";

/// The form that uploads a file.
#[derive(ToSchema)]
pub struct FileUpload {
    /// The file: a request on each line.
    #[schema(format = Binary, content_media_type = "application/octet-stream")]
    pub file: String,
    /// `batch`.
    #[schema(example = "batch")]
    pub purpose: String,
    /// How long it is kept, from an hour to 30 days. Default `store_config.max_age_s`.
    #[schema(rename = "expires_after[seconds]")]
    pub expires_after_seconds: Option<u32>,
}

/// A stored file. Times are Unix seconds.
#[derive(Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct FileObject {
    pub id: String,
    /// `file`.
    pub object: &'static str,
    pub bytes: i64,
    pub created_at: i64,
    pub expires_at: i64,
    pub filename: String,
    /// `batch` or `batch_output`.
    pub purpose: String,
    /// `processed`.
    pub status: &'static str,
}

/// How long a file is kept.
#[derive(Debug, Deserialize, ToSchema)]
pub struct ExpiresAfter {
    /// `created_at`.
    pub anchor: Option<String>,
    /// From 3,600 to 2,592,000.
    pub seconds: u32,
}

impl ExpiresAfter {
    /// `param` is this field's path in the request.
    pub fn validate(&self, param: &str) -> Result<(), ApiError> {
        let is_from_creation = self.anchor.as_ref().is_none_or(|anchor| anchor == "created_at");
        require(&format!("{param}.anchor"), is_from_creation, "must be `created_at`")?;
        within(&format!("{param}.seconds"), Some(self.seconds), 3600..=2_592_000)
    }
}
