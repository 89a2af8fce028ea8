//! `wgmma`. Each warp of a warpgroup computes its own 16 rows, and only when it waits, which is the latest that it may.

use std::array::from_fn;
use std::collections::VecDeque;

use super::Block;
use super::warp::Warp;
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
                let b: [[f32; 8]; 16] = from_fn(|k| from_fn(|column| b[column][k]));
                let totals: [[f32; 8]; 16] = from_fn(|row| {
                    a[row]
                        .iter()
                        .zip(&b)
                        .fold([0.0; 8], |total, (a, b)| from_fn(|column| total[column] + a * b[column]))
                });
                for (index, &sum) in sums.iter().enumerate() {
                    for (lane, value) in self.registers[sum].iter_mut().enumerate() {
                        let before = if pending.accumulates { f32::from_bits(*value as u32) } else { 0.0 };
                        *value = (before + totals[lane / 4 + index / 2 * 8][lane % 4 * 2 + index % 2]).to_bits().into();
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
        let mut lines = |descriptor: u64, first: usize, count: usize| {
            (first..first + count).map(|line| self.read_line(descriptor, line, block)).collect::<Result<Vec<_>, _>>()
        };
        let from_registers = |row: usize| {
            from_fn(|k| {
                let pair = self.registers[product.a[row / 8 + k / 8 * 2]][row % 8 * 4 + k % 8 / 2];
                f32::from_bits(((pair >> (16 * (k % 2))) << 16) as u32)
            })
        };
        let a = match a {
            Some(descriptor) => lines(descriptor, self.index % 4 * 16, 16)?,
            None => (0..16).map(from_registers).collect(),
        };
        Ok((a, lines(b, 0, 2 * product.sums.len())?))
    }

    fn read_line(&self, descriptor: u64, line: usize, block: &mut Block<'_>) -> Result<Line, String> {
        // The start, the leading offset, which this layout does not use, and the stride between eights of lines.
        const FIELDS: u64 = 0x3fff_3fff_3fff;
        if descriptor & !FIELDS != 1 << 62 {
            return Err(format!("only the 128-byte swizzle is simulated, not the descriptor {descriptor:#x}"));
        }
        let [start, stride] = [0, 32].map(|shift| (descriptor >> shift & 0x3fff) as usize * 16);
        let mut values = [0.0; 16];
        for (half, values) in values.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let address = swizzle(start + line / 8 * stride + line % 8 * 128 + 16 * half);
            let bytes = block.shared.access(self.index, address, 16, Access::AsyncRead)?;
            *values = from_fn(|k| f32::from_le_bytes([0, 0, bytes[2 * k], bytes[2 * k + 1]]));
        }
        Ok(values)
    }
}

/// A row of A or a column of B.
type Line = [f32; 16];
