//! The built-in routes. Each only translates, and none knows another.

mod chat;
mod completions;
mod health;
mod info;
mod metrics;
mod tokenize;
mod triton;

pub(crate) const ALL: &[crate::Route] =
    &[chat::route, completions::route, health::route, info::route, metrics::route, tokenize::route, triton::route];
