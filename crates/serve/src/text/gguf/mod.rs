//! The tokenizer that a GGUF file describes.
//!
//! A file holds the vocabulary and the merges, but only names the rule that cuts text into words. The tokenizer that is
//! built here gives the ids of the model's Hugging Face folder.
//! Where llama.cpp differs from that, the folder is followed.

mod build;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod merges;
mod rules;
mod stop_tokens;
mod tokens;

pub(super) use self::build::build;
pub(crate) use self::rules::check_supported;
pub(crate) use self::stop_tokens::stop_tokens;
pub(crate) use self::tokens::named_tokens;
