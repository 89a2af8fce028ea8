//! The built-in routes. Each only translates between its API and the pipeline, and none depends on another.

mod admin;
mod chat;
mod completions;
mod embeddings;
mod file_batches;
mod files;
mod health;
mod info;
mod kv_transfer;
mod lora;
mod messages;
mod metrics;
mod pages;
mod rerank;
mod responses;
mod tokenize;
mod triton;
mod usage;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use utoipa_axum::router::OpenApiRouter;

pub(crate) use self::pages::while_loading as pages_while_loading;
use crate::state::AppState;

/// A route plugin: gives its handlers together with their OpenAPI paths.
pub type Route = fn() -> OpenApiRouter<Arc<AppState>>;

/// A plugin's background task, which runs outside any request for as long as the server is serving.
pub type Task = fn(Arc<AppState>) -> BoxFuture<'static, ()>;

pub(crate) const ALL: &[Route] = &[
    admin::route,
    chat::route,
    completions::route,
    embeddings::route,
    file_batches::route,
    files::route,
    health::route,
    info::route,
    kv_transfer::route,
    lora::route,
    messages::route,
    metrics::route,
    pages::route,
    rerank::route,
    responses::route,
    tokenize::route,
    triton::route,
    usage::route,
];

pub(crate) const TASKS: &[Task] = &[crate::batches::run, responses::task];
