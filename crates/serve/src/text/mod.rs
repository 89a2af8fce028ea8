//! Between text and token ids.

mod detokenizer;
mod stop;
mod tokenizer;
mod vocabulary;

pub use detokenizer::Detokenizer;
pub(crate) use stop::StopMatcher;
pub(crate) use tokenizer::ESCAPE;
pub use tokenizer::Tokenizer;
pub use vocabulary::Vocabulary;
