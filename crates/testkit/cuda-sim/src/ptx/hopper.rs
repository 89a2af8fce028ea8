//! The instructions that only sm_90a has.

use super::parse::Operand::{self, List, Memory, Tensor, Value};
use super::{Address, Register, Space};

pub(crate) enum Hopper {
    LetNextKernelStart,
    WaitForEarlierKernels,
    ProxyFence,
    /// It only moves registers between warps, or warms a cache.
    Hint,
    InitMbarrier {
        at: Address,
        arrivals: Register,
    },
    Arrive {
        at: Address,
        bytes: Option<Register>,
    },
    TryWait {
        to: Register,
        at: Address,
        parity: Register,
    },
    CopyBulk {
        to: Address,
        from: Address,
        len: Register,
        mbarrier: Address,
    },
    CopyTensor {
        to: Address,
        map: Register,
        corner: [Register; 2],
        mbarrier: Address,
    },
    /// Four 8 x 8 matrices, transposed.
    StoreMatrices {
        to: Address,
        from: [Register; 4],
    },
    /// Adds four pairs of bf16 to global memory.
    Reduce {
        to: Address,
        from: [Register; 4],
    },
    WgmmaFence,
    Wgmma(Product),
    WgmmaCommit,
    /// Until only this many groups are in flight.
    WgmmaWait(usize),
}

/// `m64nNk16` in bf16 or `m64nNk32` in E4M3, with f32 sums. Either way it takes 32 bytes of each row of A and column of B.
pub(crate) struct Product {
    pub(crate) sums: Vec<Register>,
    /// A descriptor, or four registers of values.
    pub(crate) a: Vec<Register>,
    pub(crate) b: Register,
    pub(crate) accumulates: Register,
    pub(crate) is_fp8: bool,
    /// Whether B lies row by row in shared memory (MN-major), which only bf16 may. A never does here.
    pub(crate) is_b_transposed: bool,
}

/// `initial` gives the values of immediates.
pub(super) fn decode(opcode: &str, operands: &[Operand], initial: &[u64]) -> Option<Hopper> {
    let shared = |&base: &Register, &offset: &u64| Address { space: Space::Shared, base, offset };
    let global = |&base: &Register, &offset: &u64| Address { space: Space::Global, base, offset };
    // A cache hint is one more operand, which changes nothing here.
    let (opcode, operands) = match opcode.strip_suffix(".L2::cache_hint") {
        Some(opcode) => (opcode, operands.split_last()?.1),
        None => (opcode, operands),
    };
    Some(match (opcode, operands) {
        ("griddepcontrol.launch_dependents", []) => Hopper::LetNextKernelStart,
        ("griddepcontrol.wait", []) => Hopper::WaitForEarlierKernels,
        ("fence.proxy.async" | "fence.proxy.async.shared::cta", []) => Hopper::ProxyFence,
        ("prefetch.tensormap", [Memory(..)]) => Hopper::Hint,
        ("setmaxnreg.inc.sync.aligned.u32" | "setmaxnreg.dec.sync.aligned.u32", [Value(count)]) => {
            ((24..=256).contains(&initial[*count]) && initial[*count].is_multiple_of(8)).then_some(Hopper::Hint)?
        }

        ("mbarrier.init.shared::cta.b64", [Memory(base, offset), Value(arrivals)]) => {
            Hopper::InitMbarrier { at: shared(base, offset), arrivals: *arrivals }
        }
        ("mbarrier.arrive.shared::cta.b64", [Value(_), Memory(base, offset)]) => {
            Hopper::Arrive { at: shared(base, offset), bytes: None }
        }
        ("mbarrier.arrive.expect_tx.shared::cta.b64", [Value(_), Memory(base, offset), Value(bytes)]) => {
            Hopper::Arrive { at: shared(base, offset), bytes: Some(*bytes) }
        }
        (
            "mbarrier.try_wait.parity.shared::cta.b64",
            [Value(to), Memory(base, offset), Value(parity)]
            | [Value(to), Memory(base, offset), Value(parity), Value(_)],
        ) => Hopper::TryWait { to: *to, at: shared(base, offset), parity: *parity },

        (
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes",
            [Memory(to, to_offset), Memory(from, from_offset), Value(len), Memory(base, offset)],
        ) => Hopper::CopyBulk {
            to: shared(to, to_offset),
            from: global(from, from_offset),
            len: *len,
            mbarrier: shared(base, offset),
        },
        (
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes",
            [Memory(to, to_offset), Tensor(map, corner), Memory(base, offset)],
        ) => Hopper::CopyTensor {
            to: shared(to, to_offset),
            map: *map,
            corner: corner[..].try_into().ok()?,
            mbarrier: shared(base, offset),
        },
        ("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16", [Memory(base, offset), List(from)]) => {
            Hopper::StoreMatrices { to: shared(base, offset), from: from[..].try_into().ok()? }
        }
        ("red.global.add.noftz.v4.bf16x2", [Memory(base, offset), List(from)]) => {
            Hopper::Reduce { to: global(base, offset), from: from[..].try_into().ok()? }
        }

        ("wgmma.fence.sync.aligned", []) => Hopper::WgmmaFence,
        ("wgmma.commit_group.sync.aligned", []) => Hopper::WgmmaCommit,
        ("wgmma.wait_group.sync.aligned", [Value(groups)]) => Hopper::WgmmaWait(initial[*groups] as usize),
        (_, [List(sums), a, Value(b), Value(accumulates), flags @ ..]) => {
            let a = match a {
                Value(descriptor) => vec![*descriptor],
                List(values) if values.len() == 4 => values.clone(),
                _ => return None,
            };
            let flags = flags.iter().map(|flag| if let Value(flag) = flag { initial[*flag] } else { u64::MAX });
            let form = opcode.strip_prefix(&format!("wgmma.mma_async.sync.aligned.m64n{}", 2 * sums.len()))?;
            // The flags are two signs, and then in bf16 whether each operand in shared memory is transposed.
            let (is_fp8, is_b_transposed) = match (form, a.len(), &Vec::from_iter(flags)[..]) {
                ("k32.f32.e4m3.e4m3", 1, [1, 1]) => (true, false),
                ("k16.f32.bf16.bf16", 1, &[1, 1, 0, b @ (0 | 1)]) | ("k16.f32.bf16.bf16", 4, &[1, 1, b @ (0 | 1)]) => {
                    (false, b == 1)
                }
                _ => return None,
            };
            let product = Product { sums: sums.clone(), a, b: *b, accumulates: *accumulates, is_fp8, is_b_transposed };
            (sums.len() % 4 == 0 && sums.len() <= 128).then_some(Hopper::Wgmma(product))?
        }
        _ => return None,
    })
}
