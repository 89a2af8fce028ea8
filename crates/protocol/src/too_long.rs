//! The wording of a refusal for a prompt's length. Agents shorten their history when they recognise one.
//!
//! | Client | Looks for |
//! |---|---|
//! | Codex, LangChain's Python `ChatOpenAI` | The code `context_length_exceeded` |
//! | LangChain's JavaScript `ChatOpenAI`, and the Python one in a stream | `exceeds the context window` |
//! | LangChain's `ChatAnthropic`, LiteLLM | `prompt is too long` |
//! | Claude Code | `prompt is too long`, then `N tokens > M` for how much to drop |

use std::fmt::Display;

use crate::{ApiError, ErrorKind};

const TOO_LONG: &str = "prompt is too long";

impl ApiError {
    /// An error for a prompt in the field `param` that exceeds a limit, and that shortening would fix.
    pub fn too_long(param: &str, cause: impl Display) -> Self {
        let message = format!("The input exceeds the context window, since the {TOO_LONG}: {cause}");
        Self { param: Some(param.into()), ..Self::new(ErrorKind::ContextLength, message) }
    }
}

/// Rewords such an error's message as Anthropic does, so that it starts with `prompt is too long`.
pub(crate) fn anthropic_wording(message: &str) -> String {
    message.find(TOO_LONG).map_or_else(|| format!("{TOO_LONG}: {message}"), |start| message[start..].to_owned())
}
