//! The GGUF container: a header of settings and tensor descriptions, followed by the tensors' bytes.
//!
//! This module knows nothing of what the keys mean, or of how a block's bytes encode its values.
//!
//! A header is not trusted. Each length in it is compared with what is left of the file before anything is allocated,
//! and arrays stay as the file's bytes until they are asked for.

mod file;
mod ggml_type;
mod header;
mod metadata;
mod names;
mod reader;
mod value;

pub use self::file::{Gguf, Part, check_part, is_gguf};
pub use self::ggml_type::GgmlType;
pub use self::header::{Header, TensorInfo};
pub use self::metadata::Metadata;
pub use self::names::{split_names, strip_extension, strip_part_suffix};
