//! Tests of the whole server, a file per topic.

mod access;
mod accuracy;
mod agents;
mod bad_requests;
mod batches;
mod chat;
mod command_line;
mod completions;
mod config;
mod conformance;
mod connections;
mod control_tokens;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod cuda_simulator;
#[cfg(feature = "cuda")]
mod cuda_simulator_hopper;
mod custom_tools;
mod database;
mod disaggregation;
mod engine;
mod every_route;
mod grammar_limits;
mod harmony;
mod health;
mod hub;
mod lifecycle;
mod limits;
mod logs;
mod messages;
mod metrics;
mod model_configs;
mod model_folders;
mod overlap;
mod quantization;
mod reasoning;
mod responses;
mod routes;
mod sampling;
mod schemas;
mod speculation;
mod spellings;
mod stalled_engine;
mod store;
mod stored_responses;
mod streaming;
mod structured;
mod support;
mod tool_arguments;
mod tool_calls;
mod tool_history;
mod traces;
mod triton;
