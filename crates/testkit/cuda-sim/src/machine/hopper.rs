//! Runs the instructions that only sm_90a has.

use std::array::from_fn;

use half::bf16;

use super::Block;
use super::warp::{ALL, Warp, each};
use crate::memory::Access;
use crate::ptx::{Address, Hopper, Register};

impl Hopper {
    /// Whether every lane of a warp must take part.
    pub(super) fn is_collective(&self) -> bool {
        matches!(
            self,
            Self::StoreMatrices { .. } | Self::WgmmaFence | Self::Wgmma(_) | Self::WgmmaCommit | Self::WgmmaWait(_)
        )
    }
}

impl Warp {
    /// `at` is the instruction's place in the code. False if the warp must let others run, since its wait is not over.
    pub(super) fn execute_hopper(
        &mut self,
        (op, at): (&Hopper, usize),
        active: u32,
        block: &mut Block<'_>,
    ) -> Result<bool, String> {
        match op {
            _ if op.is_collective() && active != ALL => return Err("only some lanes of a warp take part".into()),
            Hopper::LetNextKernelStart => block.global.has_let_next_start_early |= self.early & active != 0,
            Hopper::WaitForEarlierKernels => (self.early, block.has_waited) = (self.early & !active, true),
            Hopper::ProxyFence => block.shared.fence(self.index),
            Hopper::Hint => {}
            Hopper::StoreMatrices { to, from } => self.store_matrices(*to, *from, block)?,
            Hopper::WgmmaFence => self.products.fence(),
            Hopper::Wgmma(product) => self.issue_product(product, at, block)?,
            Hopper::WgmmaCommit => self.products.commit(),
            Hopper::WgmmaWait(groups) => self.wait_for_products(*groups, block)?,
            &Hopper::TryWait { to, at, parity } => {
                // Lanes mostly ask the same, and one answer does for them.
                let mut last = None;
                let mut is_over = true;
                for lane in each(active) {
                    let question = (self.locate(at, lane, 8)?.1 as usize, self.registers[parity][lane] as u32);
                    let answer = match last {
                        Some((asked, answer)) if asked == question => answer,
                        _ => block.shared.try_wait(self.index, question.0, question.1)?,
                    };
                    last = Some((question, answer));
                    is_over = is_over && answer;
                    self.registers[to][lane] = answer.into();
                }
                return Ok(is_over);
            }
            _ => each(active).try_for_each(|lane| self.execute_in_lane(op, lane, block))?,
        }
        Ok(true)
    }

    fn execute_in_lane(&self, op: &Hopper, lane: usize, block: &mut Block<'_>) -> Result<(), String> {
        let mbarrier = |at| self.locate(at, lane, 8).map(|(_, at)| at as usize);
        let value = |register: Register| self.registers[register][lane] as u32;
        match *op {
            Hopper::InitMbarrier { at, arrivals } => {
                block.shared.init_mbarrier(self.index, mbarrier(at)?, value(arrivals))
            }
            Hopper::Arrive { at, bytes } => block.shared.arrive(self.index, mbarrier(at)?, bytes.map_or(0, value)),
            Hopper::CopyBulk { to, from, len, mbarrier } => self.copy_bulk([to, from, mbarrier], len, lane, block),
            Hopper::CopyTensor { to, map, corner, mbarrier } => {
                self.copy_tensor([to, mbarrier], (map, corner), lane, block)
            }
            Hopper::Reduce { to, from } => {
                let address = self.locate(to, lane, 16)?.1;
                let mut pairs = [[0; 2]; 8];
                block.global.load(address, pairs.as_flattened_mut(), self.is_early(lane))?;
                let term = |index: usize| bf16::from_bits((value(from[index / 2]) >> (16 * (index % 2))) as u16);
                let sums: [_; 8] = from_fn(|index| (bf16::from_le_bytes(pairs[index]) + term(index)).to_le_bytes());
                block.global.store(address, sums.as_flattened(), self.is_early(lane))
            }
            _ => unreachable!("the warp runs it as one"),
        }
    }

    /// Lane `8m + r` gives the address of column `r` of matrix `m`, of which lane `4g + t` has columns `2t` and `2t + 1`.
    fn store_matrices(&self, to: Address, from: [Register; 4], block: &mut Block<'_>) -> Result<(), String> {
        for lane in 0..32 {
            let pairs = &self.registers[from[lane / 8]];
            let column = lane % 8;
            let values: [_; 8] =
                from_fn(|row| ((pairs[4 * row + column / 2] >> (16 * (column % 2))) as u16).to_le_bytes());
            let address = self.locate(to, lane, 16)?.1 as usize;
            block.shared.access(self.index, address, 16, Access::Write)?.copy_from_slice(values.as_flattened());
        }
        Ok(())
    }
}
