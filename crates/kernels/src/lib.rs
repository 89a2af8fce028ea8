//! Hilt's arithmetic, behind one [`Device`] trait. This crate knows no model and no request.
//!
//! [`Reference`] is plain and obviously right. [`Cpu`] is the tuned one, and [`check`] compares any
//! device with the reference.

mod batch;
pub mod check;
mod cpu;
mod device;
mod reference;
mod weights;

pub use batch::{Adjustment, Batch, Draw, Input, Pick, Picked, Select, Sequence, TokenMask};
pub use cpu::{Cpu, Isa};
pub use device::{AttentionOptions, Device, DeviceError, Heads, KvLayout, Write};
pub use reference::Reference;
pub use weights::{Dtype, Expert, Format, Gate, MXFP4_BLOCK, MatrixSource, ReadRows, Routing};
