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

/// `m64nNk16` in bf16, with both operands K-major and f32 sums.
pub(crate) struct Product {
    pub(crate) sums: Vec<Register>,
    /// A descriptor, or four registers of values.
    pub(crate) a: Vec<Register>,
    pub(crate) b: Register,
    pub(crate) accumulates: Register,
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
            // The flags are two signs, and whether each operand in shared memory is transposed.
            let (a, plain) = match a {
                Value(descriptor) => (vec![*descriptor], &[1, 1, 0, 0][..]),
                List(values) if values.len() == 4 => (values.clone(), &[1, 1, 0][..]),
                _ => return None,
            };
            let flags = flags.iter().map(|flag| if let Value(flag) = flag { initial[*flag] } else { u64::MAX });
            let expected = format!("wgmma.mma_async.sync.aligned.m64n{}k16.f32.bf16.bf16", 2 * sums.len());
            let is_known =
                opcode == expected && sums.len() % 4 == 0 && sums.len() <= 128 && flags.eq(plain.iter().copied());
            is_known.then(|| Hopper::Wgmma(Product { sums: sums.clone(), a, b: *b, accumulates: *accumulates }))?
        }
        _ => return None,
    })
}
