//! Runs the items of stored batches in the background. A route supplies what is specific to its API, as a [`BatchApi`].
//!
//! A server can have only one batch API, because the store does not record which API an item belongs to.

mod api;
mod worker;

pub(crate) use self::api::{BatchApi, ItemReply};
pub(crate) use self::worker::run;
