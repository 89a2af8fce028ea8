//! Tests of the whole server, a file per topic.

mod accuracy;
mod bad_requests;
mod chat;
mod command_line;
mod completions;
mod config;
mod conformance;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod cuda_simulator;
mod engine;
mod harmony;
mod hub;
mod model_configs;
mod model_folders;
mod reasoning;
mod routes;
mod sampling;
mod streaming;
mod structured;
mod support;
mod tool_calls;
mod tool_history;
