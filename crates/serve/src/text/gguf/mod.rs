//! The tokenizer that a GGUF file describes.
//!
//! A GGUF file holds the vocabulary and merges, but gives only the name of its pre-tokenization rule. The tokenizer
//! built here produces the same ids as the model's Hugging Face tokenizer, even where llama.cpp differs.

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
