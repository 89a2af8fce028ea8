//! Runs the items of stored batches in the background. A route supplies what is specific to its API, as a [`BatchApi`].

mod api;
mod worker;

pub(crate) use self::api::{BatchApi, ItemReply};
pub(crate) use self::worker::run;
