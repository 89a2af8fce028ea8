//! The released types that a `Device` or an `Executor` is handed, or builds, must not change.
//!
//! A new field or variant would stop an outside implementation from compiling, or be ignored by it. Nothing here runs:
//! each function builds a type from exactly its released fields, or matches exactly its released variants. Never edit one.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use hilt_executor::kernels::*;
use hilt_executor::{Iteration, KvBlocks, KvFormat, Limits, Logprobs, Status, StepTime, Token};

macro_rules! structs {
    ($($name:ident $(<$parameter:tt>)? { $($field:ident: $kind:ty),* })*) => {
        $(const _: fn($($kind),*) = |$($field),*| _ = $name $(::<$parameter>)? { $($field),* };)*
    };
}

structs! {
    Batch { tokens: Vec<Input>, sequences: Vec<Sequence>, picks: Vec<Pick> }
    Sequence { start: usize, len: usize, blocks: Vec<u32> }
    Pick { row: usize, select: Select, logprobs: Option<usize> }
    Draw {
        mask: Option<TokenMask>, adjustments: Vec<Adjustment>, temperature: f32, top_k: usize, top_p: f32, min_p: f32,
        noise: f64
    }
    Adjustment { token: u32, repetition_penalty: f32, bias: f32 }
    Picked { token: u32, logprob: Option<f32>, top: Vec<(u32, f32)> }
    Heads { query: usize, kv: usize, dim: usize }
    AttentionOptions<u8> { window: Option<usize>, sinks: Option<u8> }
    StepLimits { rows: usize, sequences: usize, context: usize, heads: Heads, hidden: usize, vocab: usize }
    KvLayout { layers: usize, heads: Heads, blocks: usize, tokens_per_block: usize, dtype: Dtype }
    MatrixSource {
        format: Format, rows: usize, inputs: usize, read: &'static ReadRows<'static>, bias: Option<&'static [f32]>,
        gate: Option<Gate>, quantization: Quantization
    }
    Expert<u8> { gate_up: u8, down: u8 }
    Routing { top_k: usize, normalize: bool }
    Limits { max_seq_len: usize, vocab_size: usize }
    Token { id: u32, logprobs: Option<Logprobs> }
    Logprobs { logprob: f32, top: Vec<(u32, f32)> }
    StepTime { iteration: u64, span: Range<Instant>, is_prefill: bool }
    Iteration { at: SystemTime, status: Status }
    KvFormat { model: String, precision: String, layout: String, tokens_per_block: usize, block_bytes: usize }
}

const _: fn(Arc<[u32]>) -> TokenMask = TokenMask;
const _: fn(Arc<Vec<Vec<u8>>>) -> KvBlocks = KvBlocks;

const _: fn(Input) = |(Input::Token(0_u32..) | Input::Picked(0_usize..))| {};
const _: fn(Select) = |(Select::Given(0_u32..) | Select::Draw(Draw { .. }))| {};
const _: fn(Write) = |(Write::Replace | Write::Add)| {};
const _: fn(Format) = |(Format::Float(Dtype::Bf16 | Dtype::F16 | Dtype::F32) | Format::Mxfp4)| {};
const _: fn(Gate) = |(Gate::SwiGlu | Gate::ClampedSwiGlu { limit: _ })| {};
