//! How much work one prompt may cause while it is rendered and tokenized.

use hilt_protocol::ApiError;

pub(crate) struct TextLimits<'a> {
    /// The request field that errors blame.
    pub(crate) param: &'static str,
    /// The most bytes that the prompt's text may have.
    pub(crate) max_bytes: usize,
    /// Tokenizing stops soon after this many tokens. So a longer result is only the start of the prompt.
    pub(crate) max_tokens: usize,
    /// Whether the client has left. It is asked often, so it must be cheap.
    pub(crate) is_cancelled: &'a dyn Fn() -> bool,
}

impl TextLimits<'_> {
    /// No limits, for text that the server itself produces.
    pub(crate) const NONE: Self =
        Self { param: "prompt", max_bytes: usize::MAX, max_tokens: usize::MAX, is_cancelled: &|| false };

    pub(crate) fn check_bytes(&self, bytes: usize) -> Result<(), ApiError> {
        if bytes > self.max_bytes { Err(self.too_many_bytes()) } else { Ok(()) }
    }

    pub(crate) fn too_many_bytes(&self) -> ApiError {
        let cause = format!("more than {} MiB are not tokenized", self.max_bytes >> 20);
        ApiError::too_long(self.param, cause).past("max_prompt_mib")
    }

    pub(crate) fn check_cancelled(&self) -> Result<(), ApiError> {
        if (self.is_cancelled)() { Err(ApiError::internal("the client has left")) } else { Ok(()) }
    }
}
