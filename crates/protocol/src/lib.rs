//! Hilt's wire types, and the neutral conversation that every chat API is converted to. No I/O.
//!
//! In requests, unknown fields are ignored and `null` means absent.
//!
//! The types of each API's requests and replies gain fields as that API does. So they are hidden, and public only for
//! Hilt's own routes: what is kept stable is their JSON.

#[doc(hidden)]
pub mod anthropic;
mod content;
pub mod conversation;
mod error;
mod fields;
mod image;
pub mod json;
#[doc(hidden)]
pub mod list;
pub mod openai;
#[doc(hidden)]
pub mod pooling;
pub mod reply;
#[doc(hidden)]
pub mod tokenize;
mod too_long;
#[doc(hidden)]
pub mod tool_input;
#[doc(hidden)]
pub mod triton;
mod turns;
#[doc(hidden)]
pub mod usage;
mod validate;

pub use error::{ApiError, ErrorKind};
#[doc(hidden)]
pub use openai::conversation_options::ConversationOptions;

/// Whether the text could be the id of a stored object.
pub fn is_id(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
