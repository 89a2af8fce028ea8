//! Harmony, the chat format of gpt-oss. [`render`] writes a conversation, and [`Parser`] reads a reply.
//!
//! A message is `<|start|>AUTHOR<|channel|>CHANNEL<|message|>TEXT<|end|>`. The assistant reasons in the
//! `analysis` channel and answers in `final`. A call is a `commentary` message addressed `to=functions.NAME`.
//!
//! Token ids come from the model's own tokenizer, through [`Vocabulary`].

mod encoding;
mod header;
mod marker;
mod parser;
mod render;
mod typescript;

pub use encoding::{Encoding, Vocabulary};
pub use marker::Marker;
pub use parser::Parser;
pub use render::{Prompt, SystemMessage, render, render_within};
