//! The unparsed entries for the models that a server serves in addition to its top-level one.

use std::fmt;

use serde_json::{Map, Value};

use super::cli::ServeFlags;

/// The entries of the command line and of `models`, and what they take their defaults from.
#[derive(Default)]
pub(super) struct ModelList {
    pub(super) entries: Vec<Value>,
    pub(super) flags: ServeFlags,
    pub(super) file: Map<String, Value>,
}

impl fmt::Debug for ModelList {
    /// Prints only the entries, since the flags and the file may hold secrets.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(&self.entries).finish()
    }
}
