//! Token ids in, token events out. This crate knows nothing of text, HTTP or wire types.
//!
//! [`Executor`] is the seam where a whole engine can be swapped. [`Engine`] implements it on any
//! [`kernels::Device`].

mod constraint;
mod engine;
mod executor;
mod generation;
pub mod model;
mod request;

pub use async_trait::async_trait;
pub use constraint::{Constraint, Guide};
pub use engine::{Engine, EngineConfig, QueuePolicy, StartError, check_device, select_cpu};
pub use executor::{Executor, Limits, Refusal, Status};
pub use generation::{Event, FinishReason, Generation, Logprobs, Metrics, Publisher, Token};
pub use hilt_kernels as kernels;
pub use hilt_kernels::TokenMask;
pub use request::{Class, Request, Sampling};
