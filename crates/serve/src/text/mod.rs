//! Between text and token ids.

mod detokenizer;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod stop;
mod tokenizer;
mod vocabulary;

pub(crate) use detokenizer::Detokenizer;
pub(crate) use stop::StopMatcher;
pub(crate) use tokenizer::ESCAPE;
pub use tokenizer::Tokenizer;
pub use vocabulary::Vocabulary;
