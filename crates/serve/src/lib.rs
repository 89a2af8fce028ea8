//! The Hilt server: routes over one pipeline over an [`hilt_executor::Executor`].
//!
//! To add a route or an executor from another crate, put it in a [`Registry`] and call [`run`].

mod backends;
mod batches;
mod bench;
mod chat;
mod command;
pub mod config;
mod file_size_limit;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod grammar;
pub mod http;
mod hub;
mod images;
mod inspect;
mod lifecycle;
mod listener;
mod logging;
mod lora;
mod middleware;
mod model;
mod models;
pub mod pipeline;
mod registry;
mod routes;
mod run_batch;
mod server;
mod startup;
mod state;
mod store;
pub mod telemetry;
mod tenants;
pub mod text;
mod tls;
mod transfer;

pub use backends::Backend;
#[doc(hidden)]
pub use backends::FreeMemory;
pub use command::{run, run_with};
pub use registry::Registry;
pub use routes::{Route, Task};
pub use server::Server;
pub use state::AppState;
