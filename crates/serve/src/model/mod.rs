//! Loading the parts of a model that deal in text and images.

mod draft;
mod pooling_text;
mod source;
mod templates;
mod text;
mod vision;

pub(crate) use self::draft::with_draft_model;
pub(crate) use self::pooling_text::{PairFormat, PoolingText};
pub(crate) use self::text::ModelText;
pub(crate) use self::vision::ModelVision;
