//! Tests of the whole server, a file per topic.

mod accuracy;
mod bad_requests;
mod chat;
mod command_line;
mod completions;
mod config;
mod conformance;
mod engine;
mod hub;
mod model_folders;
mod routes;
mod sampling;
mod streaming;
mod support;
