//! The Hilt server: routes over one pipeline over an [`hilt_executor::Executor`].
//!
//! To add a route or an executor from another crate, put it in a [`Registry`] and call [`run`].

mod backends;
mod command;
pub mod config;
mod door;
mod file_size_limit;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod grammar;
pub mod http;
mod lifecycle;
mod logging;
mod model;
pub mod pipeline;
mod registry;
mod routes;
mod server;
mod store;
pub mod telemetry;
pub mod text;
mod transfer;

pub use command::{run, run_with};
pub use registry::{Backend, Registry, Route, Task};
pub use server::{AppState, Server};
