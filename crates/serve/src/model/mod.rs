//! Loading the parts of a model that deal in text.

mod templates;
mod text;

pub(crate) use self::text::ModelText;
