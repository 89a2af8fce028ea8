//! `wgmma`. Each warp of a warpgroup computes its own 16 rows, and only when it waits, which is the latest that it may.

use std::array::from_fn;
use std::collections::VecDeque;
use std::ops::Range;

use super::Block;
use super::warp::Warp;
use crate::e4m3;
use crate::memory::Access;
use crate::ptx::{Hopper, Op, Product, Register};
use crate::tensor_map::swizzle;

/// A warp's products in flight, and the state of the registers that they use.
#[derive(Default)]
pub(super) struct Products {
    pending: VecDeque<Pending>,
    committed: usize,
    /// How many fences it has passed.
    fences: u32,
    /// For each register: how many products in flight use it, and the fences before anything else last did.
    registers: Vec<(u32, u32)>,
}

struct Pending {
    group: usize,
    /// The instruction.
    at: usize,
    /// Read when it was issued, since their registers may be used again. A's may be in registers instead.
    descriptors: (Option<u64>, u64),
    accumulates: bool,
}

impl Product {
    /// The terms of each sum.
    fn depth(&self) -> usize {
        if self.is_fp8 { 32 } else { 16 }
    }

    fn held_registers(&self) -> impl Iterator<Item = Register> {
        self.sums.iter().chain(self.a.iter().filter(|_| self.a.len() > 1)).copied()
    }
}

impl Products {
    pub(super) fn new(registers: usize) -> Self {
        Self { registers: vec![(0, 0); registers], ..Self::default() }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    pub(super) fn fence(&mut self) {
        self.fences += 1;
    }

    pub(super) fn commit(&mut self) {
        self.committed += 1;
    }

    /// Notes that another kind of instruction uses these.
    #[inline]
    pub(super) fn touch(&mut self, registers: &[Register]) -> Result<(), String> {
        for &register in registers {
            let (holders, last_used) = &mut self.registers[register];
            if *holders > 0 {
                return Err("missing wgmma wait: a product in flight holds this register".into());
            }
            *last_used = self.fences;
        }
        Ok(())
    }
}

impl Warp {
    pub(super) fn issue_product(&mut self, product: &Product, at: usize, block: &mut Block<'_>) -> Result<(), String> {
        if self.index / 4 * 4 + 4 > block.warps {
            return Err(format!("warp {} is not in a whole warpgroup", self.index));
        }
        for register in product.held_registers() {
            let (holders, last_used) = &mut self.products.registers[register];
            if *last_used == self.products.fences {
                return Err("missing wgmma fence: a register of this product has been used since the last".into());
            }
            *holders += 1;
        }
        let uniform = |register: Register| match self.registers[register] {
            [first, rest @ ..] if rest == [first; 31] => Ok(first),
            _ => Err("the lanes of a warp differ over a wgmma descriptor"),
        };
        let descriptors = ((product.a.len() == 1).then(|| uniform(product.a[0])).transpose()?, uniform(product.b)?);
        // It may read its operands at any time from now until it is waited for, so both moments count.
        self.read_operands(product, descriptors, block)?;
        let accumulates = self.registers[product.accumulates][0] & 1 == 1;
        self.products.pending.push_back(Pending { group: self.products.committed, at, descriptors, accumulates });
        Ok(())
    }

    pub(super) fn wait_for_products(&mut self, groups: usize, block: &mut Block<'_>) -> Result<(), String> {
        let committed = self.products.committed;
        let kernel = block.kernel;
        while let Some(pending) = self.products.pending.pop_front_if(|pending| pending.group + groups < committed) {
            let Op::Hopper(Hopper::Wgmma(product)) = &kernel.code[pending.at].op else { unreachable!("it was issued") };
            let (a, b) = self.read_operands(product, pending.descriptors, block)?;
            // Lane `4g + t` has columns `2t` and `2t + 1` of rows `g` and `g + 8`, for each eight columns.
            for (sums, b) in product.sums.as_chunks::<4>().0.iter().zip(b.as_chunks::<8>().0) {
                let b: [[f32; 8]; LINE] = from_fn(|k| from_fn(|column| b[column][k]));
                for (row, a) in a.iter().enumerate() {
                    let place = |column: usize| (sums[row / 8 * 2 + column % 2], row % 8 * 4 + column / 2);
                    let before = from_fn(place).map(|(register, lane)| match pending.accumulates {
                        true => f32::from_bits(self.registers[register][lane] as u32),
                        false => 0.0,
                    });
                    let after = if product.is_fp8 { add_fp8(before, a, &b) } else { add_bf16(before, a, &b) };
                    for (column, sum) in after.into_iter().enumerate() {
                        let (register, lane) = place(column);
                        self.registers[register][lane] = sum.to_bits().into();
                    }
                }
            }
            for register in product.held_registers() {
                self.products.registers[register].0 -= 1;
            }
        }
        Ok(())
    }

    /// This warp's rows of A, and all the columns of B.
    fn read_operands(
        &self,
        product: &Product,
        (a, b): (Option<u64>, u64),
        block: &mut Block<'_>,
    ) -> Result<(Vec<Line>, Vec<Line>), String> {
        let from_registers = |row: usize| {
            let mut line = [0.0; LINE];
            for (k, value) in line[..16].iter_mut().enumerate() {
                let pair = self.registers[product.a[row / 8 + k / 8 * 2]][row % 8 * 4 + k % 8 / 2];
                *value = f32::from_bits(((pair >> (16 * (k % 2))) << 16) as u32);
            }
            line
        };
        let own_rows = self.index % 4 * 16..self.index % 4 * 16 + 16;
        let a = match a {
            Some(descriptor) => self.read_lines(product, Descriptor::decode(descriptor)?, own_rows, block)?,
            None => (0..16).map(from_registers).collect(),
        };
        let columns = 2 * product.sums.len();
        let b = match product.is_b_transposed {
            true => self.read_transposed(Descriptor::decode(b)?, columns, block)?,
            false => self.read_lines(product, Descriptor::decode(b)?, 0..columns, block)?,
        };
        Ok((a, b))
    }

    /// An operand that is K-major: each line is 32 bytes of a row of 128, and eight rows lie together.
    fn read_lines(
        &self,
        product: &Product,
        from: Descriptor,
        lines: Range<usize>,
        block: &mut Block<'_>,
    ) -> Result<Vec<Line>, String> {
        let read = |line: usize| {
            let mut values = [0.0; LINE];
            for (half, values) in values.chunks_mut(product.depth() / 2).take(2).enumerate() {
                let bytes = self.read_piece(from.start + line / 8 * from.stride + line % 8 * 128 + 16 * half, block)?;
                match product.is_fp8 {
                    true => values.copy_from_slice(&bytes.map(|code| e4m3::VALUES[usize::from(code)])),
                    false => values.copy_from_slice(&widen(bytes)),
                }
            }
            Ok(values)
        };
        lines.map(read).collect()
    }

    /// One that is MN-major: a row of 128 bytes has one term of 64 columns, and eight terms lie together.
    fn read_transposed(&self, from: Descriptor, columns: usize, block: &mut Block<'_>) -> Result<Vec<Line>, String> {
        let mut lines = vec![[0.0; LINE]; columns];
        for (eight, lines) in lines.chunks_mut(8).enumerate() {
            for k in 0..16 {
                let address =
                    from.start + eight / 8 * from.leading + k / 8 * from.stride + k % 8 * 128 + eight % 8 * 16;
                for (line, value) in lines.iter_mut().zip(widen(self.read_piece(address, block)?)) {
                    line[k] = value;
                }
            }
        }
        Ok(lines)
    }

    fn read_piece(&self, address: usize, block: &mut Block<'_>) -> Result<[u8; 16], String> {
        let bytes = block.shared.access(self.index, swizzle(address), 16, Access::AsyncRead)?;
        Ok(from_fn(|at| bytes[at]))
    }
}

/// Adds a row of A times eight columns of B to their sums.
fn add_bf16(before: [f32; 8], a: &Line, b: &[[f32; 8]; LINE]) -> [f32; 8] {
    let terms = a[..LINE / 2].iter().zip(b);
    let totals = terms.fold([0.0; 8], |total, (a, b)| from_fn(|column| total[column] + a * b[column]));
    from_fn(|column| before[column] + totals[column])
}

/// The same in FP8, where Hopper keeps fewer bits than an f32 has. It shifts the products and the old sum to the
/// exponent of the largest among them, and drops what lies more than 13 bits below it (DeepSeek-V3's report, 3.5.2).
fn add_fp8(before: [f32; 8], a: &Line, b: &[[f32; 8]; LINE]) -> [f32; 8] {
    const KEPT_BITS: u32 = 13;
    const EXPONENT: u32 = 0x7f80_0000;
    const DROPPED: u32 = (1 << (23 - KEPT_BITS)) - 1;

    let mut terms = [before; LINE + 1];
    let mut largest = before.map(f32::abs);
    for k in 0..LINE {
        for column in 0..8 {
            terms[k][column] = a[k] * b[k][column];
            let size = terms[k][column].abs();
            largest[column] = if size > largest[column] { size } else { largest[column] };
        }
    }
    let unit = largest.map(|size| f32::from_bits(size.to_bits() & EXPONENT) / (1 << KEPT_BITS) as f32);
    let mut totals = [0.0_f32; 8];
    for term in &terms {
        for column in 0..8 {
            // Adding this rounds to whole units, and is much quicker than a conversion to an integer.
            let rounder = unit[column] * (1 << 23) as f32;
            let size = term[column].abs();
            let nearest = size + rounder - rounder;
            let truncated = nearest - if nearest > size { unit[column] } else { 0.0 };
            totals[column] += truncated.copysign(term[column]);
        }
    }
    totals.map(|total| f32::from_bits(total.to_bits() & !DROPPED))
}

/// Where an operand is in shared memory. All three are in bytes.
#[derive(Clone, Copy)]
struct Descriptor {
    start: usize,
    /// From 64 columns of a transposed operand to the next.
    leading: usize,
    /// From eight rows of 128 bytes to the next.
    stride: usize,
}

impl Descriptor {
    fn decode(bits: u64) -> Result<Self, String> {
        const FIELDS: u64 = 0x3fff_3fff_3fff;
        if bits & !FIELDS != 1 << 62 {
            return Err(format!("only the 128-byte swizzle is simulated, not the descriptor {bits:#x}"));
        }
        let [start, leading, stride] = [0, 16, 32].map(|shift| (bits >> shift & 0x3fff) as usize * 16);
        Ok(Self { start, leading, stride })
    }
}

/// Eight bf16.
fn widen(bytes: [u8; 16]) -> [f32; 8] {
    from_fn(|k| f32::from_le_bytes([0, 0, bytes[2 * k], bytes[2 * k + 1]]))
}

/// A row of A or a column of B. One in bf16 fills only the first half.
type Line = [f32; LINE];
const LINE: usize = 32;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_in_fp8_lose_what_is_more_than_13_bits_below_the_largest_term() {
        let before = [0.0, 8192.0, 16384.0, 32768.0, -16384.0, 16383.0, f32::NAN, 0.0];
        let mut b = [[1.0; 8]; LINE];
        b[0][7] = f32::NAN;
        let sums = add_fp8(before, &[3.0; LINE], &b);
        assert_eq!(sums[..6], [96.0, 8288.0, 16448.0, 32768.0, -16320.0, 16478.0]);
        assert!(sums[6].is_nan() && sums[7].is_nan());
    }
}
