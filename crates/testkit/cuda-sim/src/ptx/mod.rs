//! PTX text, decoded into instructions whose operands are all registers.

mod alu;
mod decode;
mod hopper;
mod parse;

use std::collections::HashMap;
use std::sync::Arc;

pub(crate) use self::hopper::{Hopper, Product};

/// One value for each thread of a warp. An instruction looks only at as many low bits as its type has.
pub(crate) type Lanes = [u64; 32];
/// An index into a warp's registers.
pub(crate) type Register = usize;
pub(crate) type Compute = fn([&Lanes; 4]) -> Lanes;

/// A shared address is a generic one once this is added.
pub(crate) const SHARED_WINDOW: u64 = 0x7f << 56;
/// And a parameter's, once this is.
pub(crate) const PARAMETER_WINDOW: u64 = 0x7e << 56;
/// These are the first registers. Each has an `x`, a `y` and a `z`.
pub(crate) const SPECIAL: [&str; 4] = ["%tid", "%ntid", "%ctaid", "%nctaid"];

/// The kernels of one PTX file.
#[derive(Clone)]
pub struct Module(HashMap<String, Arc<Kernel>>);

impl Module {
    /// Decodes every instruction, and refuses any that it does not know.
    pub fn parse(source: &str) -> Result<Self, String> {
        Ok(Self(parse::kernels(source)?.into_iter().map(|kernel| (kernel.name.clone(), Arc::new(kernel))).collect()))
    }

    /// Whether it is for sm_90a, which runs on nothing else.
    pub(crate) fn is_hopper(&self) -> bool {
        self.0.values().any(|kernel| kernel.is_hopper)
    }

    /// The kernel with this name.
    pub fn kernel(&self, name: &str) -> Option<Arc<Kernel>> {
        self.0.get(name).cloned()
    }
}

/// A kernel that is ready to launch.
#[derive(Default)]
pub struct Kernel {
    pub(crate) name: String,
    pub(crate) is_hopper: bool,
    /// The offset and size of each.
    pub(crate) parameters: Vec<(usize, usize)>,
    pub(crate) max_threads: Option<usize>,
    /// Dynamic shared memory starts here.
    pub(crate) static_shared: usize,
    /// What each register starts as. Immediates are registers that are never written.
    pub(crate) registers: Vec<u64>,
    pub(crate) code: Vec<Instruction>,
}

pub(crate) struct Instruction {
    /// A predicate, and whether it is negated.
    pub(crate) guard: Option<(Register, bool)>,
    pub(crate) op: Op,
    pub(crate) line: usize,
    /// Every register that it names, if the kernel is Hopper's and this is not a `wgmma` product.
    pub(crate) registers: Vec<Register>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    Generic,
    Global,
    Shared,
    Parameter,
}

#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub(crate) space: Space,
    pub(crate) base: Register,
    pub(crate) offset: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

pub(crate) enum Op {
    Compute {
        compute: Compute,
        to: Register,
        from: [Register; 4],
    },
    /// Joins values of `bits` each, the first lowest.
    Pack {
        to: Register,
        from: Vec<Register>,
        bits: usize,
    },
    Unpack {
        to: Vec<Register>,
        from: Register,
        bits: usize,
    },
    Load {
        to: Vec<Register>,
        from: Address,
        size: usize,
        is_signed: bool,
    },
    Store {
        to: Address,
        from: Vec<Register>,
        size: usize,
    },
    Atomic {
        to: Register,
        at: Address,
        operand: Register,
        size: usize,
        update: fn(u64, u64) -> u64,
    },
    Branch(usize),
    Exit,
    /// Blocks run one after another and warps take turns, so memory is always in order.
    Fence,
    /// Its number, and the threads that it waits for if those are not the whole block.
    Barrier(Register, Option<usize>),
    /// Waits for these lanes of the warp.
    SyncWarp(Register),
    Hopper(Hopper),
    /// `from` is the value, the lane or distance, the clamp and the members.
    Shuffle {
        mode: Shuffle,
        to: Register,
        in_range: Option<Register>,
        from: [Register; 4],
    },
    LoadMatrices {
        to: Vec<Register>,
        from: Address,
        transposes: bool,
    },
    /// `m16n8k16` in bf16, with f32 sums.
    Mma {
        to: [Register; 4],
        a: [Register; 4],
        b: [Register; 2],
        sums: [Register; 4],
    },
    /// Copies `len` of `size` bytes, and fills the rest with zeros.
    CopyAsync {
        to: Address,
        from: Address,
        size: usize,
        len: Register,
    },
    CommitCopies,
    /// Until only this many groups are in flight.
    WaitCopies {
        groups: usize,
        commits: bool,
    },
}
