//! A page of a list, as OpenAI's API gives one.

use serde::Serialize;
use utoipa::ToSchema;

/// A page of a list.
#[derive(Debug, Serialize, ToSchema)]
pub struct Page<T> {
    /// `list`.
    pub object: &'static str,
    /// What is on the page.
    pub data: Vec<T>,
    /// The id of its first entry, or empty if it has none.
    pub first_id: String,
    /// The id of the last item. Pass it as `after` to get the next page.
    pub last_id: String,
    /// Whether there is a next page.
    pub has_more: bool,
}

impl<T> Page<T> {
    /// `entries` each come with their id.
    pub fn new(entries: impl IntoIterator<Item = (String, T)>, has_more: bool) -> Self {
        let (ids, data): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        let [first_id, last_id] = [ids.first(), ids.last()].map(|id| id.cloned().unwrap_or_default());
        Self { object: "list", data, first_id, last_id, has_more }
    }
}
