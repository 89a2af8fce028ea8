//! From an opcode and its operands to an [`Op`]. Every modifier must be accounted for.

use super::parse::Operand::{self, List, Memory, Tensor, Value};
use super::{Address, Op, Register, Shuffle, Space, alu};

/// `initial` gives the values of immediates.
pub(super) fn decode(opcode: &str, operands: &[Operand], initial: &[u64]) -> Option<Op> {
    let parts: Vec<&str> = opcode.split('.').collect();
    let at = |space, &base: &Register, &offset: &u64| Address { space, base, offset };
    Some(match (&parts[..], operands) {
        (["ret" | "exit"], []) => Op::Exit,
        (["membar", "gl"] | ["fence", "sc" | "acq_rel", "gpu"], []) => Op::Fence,
        (["bar" | "barrier", "sync"], [Value(id)]) => Op::Barrier(*id, None),
        (["bar" | "barrier", "sync"], [Value(id), Value(threads)]) if initial[*threads].is_multiple_of(32) => {
            Op::Barrier(*id, Some(initial[*threads] as usize))
        }
        (["bar", "warp", "sync"], [Value(members)]) => Op::SyncWarp(*members),

        (["ld", modifiers @ .., kind], [to, Memory(base, offset)]) => {
            let space = space(modifiers, to)?;
            let to = list(to)?;
            Op::Load { to, from: at(space, base, offset), size: size(kind)?, is_signed: kind.starts_with('s') }
        }
        (["st", modifiers @ .., kind], [Memory(base, offset), from]) => {
            let space = space(modifiers, from).filter(|&space| space != Space::Parameter)?;
            Op::Store { to: at(space, base, offset), from: list(from)?, size: size(kind)? }
        }
        (["atom", modifiers @ .., operation, kind], [result @ Value(to), Memory(base, offset), Value(operand)]) => {
            let update: fn(u64, u64) -> u64 = match (*operation, *kind) {
                ("add", "u32" | "s32" | "u64") => u64::wrapping_add,
                ("or", "b32") => |old, bits| old | bits,
                ("inc", "u32") => |old, limit| if old as u32 >= limit as u32 { 0 } else { old + 1 },
                _ => return None,
            };
            Op::Atomic {
                to: *to,
                at: at(space(modifiers, result)?, base, offset),
                operand: *operand,
                size: size(kind)?,
                update,
            }
        }

        (["mov", kind], [Value(to), List(from)]) => {
            Op::Pack { to: *to, from: from.clone(), bits: 8 * size(kind)? / from.len() }
        }
        (["mov", kind], [List(to), Value(from)]) => {
            Op::Unpack { to: to.clone(), from: *from, bits: 8 * size(kind)? / to.len() }
        }

        (["shfl", "sync", mode, "b32"], [to, Value(value), Value(lane), Value(clamp), Value(members)]) => {
            let mode = match *mode {
                "up" => Shuffle::Up,
                "down" => Shuffle::Down,
                "bfly" => Shuffle::Butterfly,
                "idx" => Shuffle::Index,
                _ => return None,
            };
            let to = list(to)?;
            Op::Shuffle { mode, to: to[0], in_range: to.get(1).copied(), from: [*value, *lane, *clamp, *members] }
        }
        (["ldmatrix", "sync", "aligned", modifiers @ .., "shared", "b16"], [to, Memory(base, offset)]) => {
            let to = list(to)?;
            let transposes = modifiers.contains(&"trans");
            let expected = [format!("x{}", to.len()), "m8n8".into()];
            let is_exact = modifiers.len() == 2 + usize::from(transposes)
                && expected.iter().all(|each| modifiers.contains(&each.as_str()));
            (is_exact && to.len() != 3).then_some(Op::LoadMatrices {
                to,
                from: at(Space::Shared, base, offset),
                transposes,
            })?
        }
        (
            ["mma", "sync", "aligned", "m16n8k16", "row", "col", "f32", "bf16", "bf16", "f32"],
            [List(to), List(a), List(b), List(sums)],
        ) => Op::Mma {
            to: to[..].try_into().ok()?,
            a: a[..].try_into().ok()?,
            b: b[..].try_into().ok()?,
            sums: sums[..].try_into().ok()?,
        },

        (["cp", "async", "commit_group"], []) => Op::CommitCopies,
        (["cp", "async", "wait_all"], []) => Op::WaitCopies { groups: 0, commits: true },
        (["cp", "async", "wait_group"], [Value(groups)]) => {
            Op::WaitCopies { groups: initial[*groups] as usize, commits: false }
        }
        (
            ["cp", "async", cache, "shared", "global"] | ["cp", "async", cache, "shared", "global", "L2::128B"],
            [Memory(to, to_offset), Memory(from, from_offset), Value(size), rest @ ..],
        ) => {
            let len = match (*cache, initial[*size], rest) {
                ("cg", 16, []) | ("ca", 4 | 8 | 16, []) => size,
                ("cg", 16, [Value(len)]) | ("ca", 4 | 8 | 16, [Value(len)]) => len,
                _ => return None,
            };
            let to = at(Space::Shared, to, to_offset);
            let from = at(Space::Global, from, from_offset);
            Op::CopyAsync { to, from, size: initial[*size] as usize, len: *len }
        }

        (_, [Value(to), sources @ ..]) => {
            let (compute, count) = alu::lookup(&parts).filter(|(_, count)| *count == sources.len())?;
            let mut from = [0; 4];
            for (from, source) in from[..count].iter_mut().zip(sources) {
                let Value(register) = source else { return None };
                *from = *register;
            }
            Op::Compute { compute, to: *to, from }
        }
        _ => return None,
    })
}

fn list(operand: &Operand) -> Option<Vec<Register>> {
    match operand {
        Value(register) => Some(vec![*register]),
        List(registers) => Some(registers.clone()),
        Memory(..) | Tensor(..) => None,
    }
}

fn size(kind: &str) -> Option<usize> {
    match kind.split_at_checked(1)? {
        ("b" | "u" | "s", bits @ ("8" | "16" | "32" | "64")) | ("f", bits @ "32") => {
            Some(bits.parse::<usize>().ok()? / 8)
        }
        _ => None,
    }
}

/// Checks the modifiers of a load or store of `values`. Cache hints change nothing here.
fn space(modifiers: &[&str], values: &Operand) -> Option<Space> {
    let mut space = Space::Generic;
    let mut count = 1;
    for &modifier in modifiers {
        match modifier {
            "global" => space = Space::Global,
            "shared" => space = Space::Shared,
            "param" => space = Space::Parameter,
            "v2" => count = 2,
            "v4" => count = 4,
            "nc" | "cg" | "L2::128B" => {}
            _ => return None,
        }
    }
    (list(values)?.len() == count).then_some(space)
}
