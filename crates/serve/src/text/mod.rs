//! Between text and token ids.

mod added_tokens;
mod byte_level;
mod config;
mod detokenizer;
pub(crate) mod files;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(crate) mod gguf;
mod limits;
mod long_words;
mod markers;
mod normalizer;
mod pre_tokenizer;
mod stop;
#[cfg(test)]
mod tests;
mod tiktoken;
mod tokenizer;
mod vocabulary;

pub(crate) use config::TokenizerConfig;
pub(crate) use detokenizer::Detokenizer;
pub(crate) use limits::TextLimits;
pub(crate) use markers::{ESCAPE, Markers};
pub(crate) use stop::{StopMatcher, StopStrings};
pub use tokenizer::Tokenizer;
pub(crate) use tokenizer::{PairLayout, PairPart};
pub use vocabulary::Vocabulary;
