//! Token ids in, token events out. This crate knows nothing of text, HTTP or wire types.
//!
//! [`Executor`] is the seam where a whole engine can be swapped. [`Engine`] implements it on any
//! [`kernels::Device`], and [`PoolingEngine`] does so for embedding models and rerankers.

mod adapter;
#[doc(hidden)]
pub mod benchmark;
mod check;
mod constraint;
mod engine;
mod error;
mod executor;
mod fair_share;
mod files;
mod footprint;
mod generation;
#[doc(hidden)]
pub mod gguf;
mod image;
mod load_progress;
mod metrics;
pub mod model;
mod pooling;
mod pooling_request;
mod request;
mod sizing;
mod task;
mod tenant;
mod timings;
mod transfer;
mod turns;

pub use adapter::Adapter;
pub use async_trait::async_trait;
pub use check::{check_device, select_cpu};
pub use constraint::{Constraint, Guide};
pub use engine::{
    DiskCache, DraftHead, DraftModel, Engine, EngineConfig, LoraConfig, NGram, QueuePolicy, VisionConfig,
};
pub use error::StartError;
pub use executor::{Executor, Limits};
pub use footprint::Footprint;
pub use generation::{Event, FinishReason, Generation, Logprobs, Publisher, Token};
pub use hilt_kernels as kernels;
pub use hilt_kernels::TokenMask;
pub use image::{Image, Normalization, Pixels};
pub use load_progress::LoadProgress;
pub use metrics::{
    Drafts, Fallback, Iteration, KvCounts, LowerTierStats, Metrics, PerfMetrics, Status, StepStats, StepTime, Timeline,
};
pub use pooling::PoolingEngine;
pub use pooling_request::{Pooled, PoolingInfo, PoolingInput, PoolingRequest};
pub use request::{Class, Refusal, Request, Sampling};
pub use sizing::Sizing;
pub use task::Task;
pub use tenant::Tenant;
pub use timings::{Timing, Timings};
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub use timings::{time_cuda, time_tuned_cuda, tune_cuda};
pub use transfer::{KvBlocks, KvFormat};
pub use turns::Turns;
