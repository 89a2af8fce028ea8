//! Hilt's wire types, and the neutral conversation that every chat API lowers to. No I/O.
//!
//! In requests, unknown fields are ignored and `null` means absent.

pub mod conversation;
mod error;
pub mod json;
pub mod openai;
pub mod reply;
pub mod tokenize;
pub mod triton;

pub use error::{ApiError, ErrorKind};
