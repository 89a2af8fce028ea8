//! Hilt's arithmetic, behind one [`Device`] trait. This crate knows no model and no request.
//!
//! [`Reference`] is plain and obviously right. [`Cpu`] and `Cuda` are the tuned ones, and [`check`] compares any
//! device with the reference.

mod batch;
pub mod check;
mod column_selection;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod encoded_source;
mod encoder;
mod encoding;
mod error;
mod exchange;
mod fp8;
mod hadamard;
mod input_rounding;
mod int16;
mod kv_entry;
mod kv_integers;
mod kv_layout;
mod low_rank;
mod operands;
mod operation;
mod packing;
mod quantize;
mod ranks;
mod recurrent;
mod reference;
mod routing;
mod row_chain;
mod state;
mod weights;

pub use batch::{Adjustment, Batch, Draw, Input, Pick, Picked, Select, Sequence, TokenMask};
pub use column_selection::ColumnSelection;
pub use cpu::{Ceilings, Cpu, Isa, default_threads, memory_left};
#[cfg(feature = "cuda")]
pub use cuda::{Cuda, CudaOptions, GemmTime, ProbeError, Target, TileTable, TimedWeights};
pub use device::Device;
pub use encoded_source::{EncodedSource, MatrixPart, Storage};
pub use encoder::{BidirectionalAttention, LayerNorm, Reduction, RowCopy, RowPool, gelu};
pub use encoding::{CODE_GROUP, Codes, Encoding, Factor, MIN_SPAN, Number, Offset, Plane};
pub use error::DeviceError;
pub use fp8::KvScales;
pub use kv_entry::KvEntry;
pub use kv_integers::KvIntegers;
pub use kv_layout::{Heads, KvGroups, KvLayer, KvLayout};
pub use low_rank::{AdaptedLayer, AdapterLimits, LowRankTerm, LowRankUpdate};
pub use operands::{AttentionOptions, QueryScaling, Rounding, SegmentNorm, StepLimits};
pub use operation::Operation;
pub use ranks::{Abort, Rank};
pub use recurrent::{
    Convolution, ConvolutionKind, GatedNorm, MAX_CONVOLUTION_TAPS, Recurrence, RecurrentHeads, UpdateRule,
    convolution_state_len,
};
pub use reference::Reference;
pub use routing::{Router, Routing, Scoring, SigmoidScoring};
pub use row_chain::RowOperation;
pub use state::{StateLayout, StateSave, StateUpdate};
pub use weights::{Activation, Dtype, Expert, Format, Gate, MXFP4_BLOCK, MatrixSource, Quantization, ReadRows, Write};
