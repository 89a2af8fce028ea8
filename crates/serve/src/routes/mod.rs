//! The built-in routes. Each only translates, and none knows another.

mod chat;
mod completions;
mod health;
mod info;
mod kv_transfer;
mod messages;
mod metrics;
mod pages;
mod responses;
mod tokenize;
mod triton;

pub(crate) const ALL: &[crate::Route] = &[
    chat::route,
    completions::route,
    health::route,
    info::route,
    kv_transfer::route,
    messages::route,
    metrics::route,
    pages::route,
    responses::route,
    tokenize::route,
    triton::route,
];

pub(crate) const TASKS: &[crate::Task] = &[messages::task, responses::task];
