//! An error for a client, before it is converted to a particular API's format.

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// What kind of failure it is.
    pub kind: ErrorKind,
    /// A human-readable description of the cause.
    pub message: String,
    /// The request field at fault.
    pub param: Option<String>,
}

/// The kinds of failure that clients tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is malformed, or asks for something that cannot be done.
    Invalid,
    /// The prompt does not fit the context. Agents compact their history on seeing this.
    ContextLength,
    /// `priority` is out of range.
    Unprocessable,
    /// The API key is missing or wrong.
    Unauthorized,
    /// The caller is not permitted to do this.
    Forbidden,
    /// There is no such route, or no such stored object.
    NotFound,
    /// The route has no such method.
    MethodNotAllowed,
    /// The body did not arrive in time.
    Timeout,
    /// The body is above the limit.
    TooLarge,
    /// The body is compressed in a way that the server cannot undo.
    UnsupportedEncoding,
    /// The server has no capacity for the request now.
    Overloaded,
    /// The server or its engine failed.
    Internal,
    /// The server is starting or stopping, or its store cannot be reached or is full.
    Unavailable,
}

impl ErrorKind {
    /// The HTTP status.
    pub fn status(self) -> u16 {
        match self {
            Self::Invalid | Self::ContextLength => 400,
            Self::Unauthorized => 401,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::Timeout => 408,
            Self::TooLarge => 413,
            Self::UnsupportedEncoding => 415,
            Self::Unprocessable => 422,
            Self::Overloaded => 429,
            Self::Internal => 500,
            Self::Unavailable => 503,
        }
    }
}

impl ApiError {
    /// The limit on a message's length. A message may quote the request, which may be huge.
    const MAX_MESSAGE: usize = 1024;

    /// An error that names no request field.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if message.len() > Self::MAX_MESSAGE {
            // The end is kept, since it says what was expected.
            let half = Self::MAX_MESSAGE / 2;
            message.replace_range(
                message.floor_char_boundary(half)..message.ceil_char_boundary(message.len() - half),
                "…",
            );
        }
        Self { kind, message, param: None }
    }

    /// A bad value in the field `param`. The message starts with the field's name.
    pub fn invalid(param: &str, cause: impl std::fmt::Display) -> Self {
        Self { param: Some(param.into()), ..Self::new(ErrorKind::Invalid, format!("{param}: {cause}")) }
    }

    /// Replaces `chat` with `own` in the path of the offending field, for an API that names the field differently from
    /// chat.
    #[must_use]
    pub fn renamed(self, chat: &str, own: &str) -> Self {
        let Some(param) = self.param.as_ref().filter(|param| param.contains(chat)) else { return self };
        let renamed = param.replacen(chat, own, 1);
        let message =
            self.message.strip_prefix(param).map_or(self.message.clone(), |cause| format!("{renamed}{cause}"));
        Self { kind: self.kind, message, param: Some(renamed) }
    }

    /// Renames the offending field to the alias that the request used. Each pair is a field's usual name and that
    /// alias.
    #[doc(hidden)]
    #[must_use]
    pub fn respelled(self, spellings: &[(&str, &str)]) -> Self {
        let Some(param) = self.param.clone() else { return self };
        let field = param.split('.').next().unwrap_or_default();
        match spellings.iter().find(|(usual, sent)| *usual == field && usual != sent) {
            Some((_, sent)) => self.renamed(&param, sent),
            None => self,
        }
    }

    /// The field `param` is required.
    pub fn missing(param: &str) -> Self {
        Self::invalid(param, "this field is required")
    }

    /// Appends the name of the limit that the request exceeded, so that the operator knows which setting to raise.
    #[must_use]
    pub fn past(self, limit: &str) -> Self {
        Self { message: format!("{} (the server's limits_config.{limit})", self.message), ..self }
    }

    /// An error for when the server as a whole has reached `limit`.
    pub fn overloaded(cause: &str, limit: &str) -> Self {
        Self::new(ErrorKind::Overloaded, format!("{cause}; try again shortly")).past(limit)
    }

    /// A failure of the server's own.
    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }
}
