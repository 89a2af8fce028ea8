//! Loading the parts of a model that deal in text.

mod source;
mod templates;
mod text;

pub(crate) use self::text::ModelText;
