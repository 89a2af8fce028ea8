//! Streams a call's input while the model writes it, for APIs whose clients cannot be given the model's text as it is.

mod object;
mod string;
mod text;

pub use self::object::ObjectPieces;
pub use self::text::TextPieces;
