//! The instructions in which a warp's lanes work together. The layouts are those of the PTX manual.

use std::array::from_fn;

use super::Block;
use super::warp::{ALL, Warp, each};
use crate::memory::Access;
use crate::ptx::{Address, Register, Shuffle};

impl Warp {
    pub(super) fn shuffle(
        &mut self,
        mode: Shuffle,
        (to, in_range): (Register, Option<Register>),
        from: [Register; 4],
        active: u32,
    ) -> Result<(), String> {
        let [values, operands, clamps, members] = from.map(|from| self.registers[from]);
        for lane in each(active) {
            let own = lane as i32;
            let operand = operands[lane] as i32 & 31;
            let clamp = clamps[lane] as i32;
            let segment = clamp >> 8 & 31;
            let bound = own & segment | clamp & 31 & !segment;
            let source = match mode {
                Shuffle::Up => Some(own - operand).filter(|&source| source >= bound),
                Shuffle::Down => Some(own + operand).filter(|&source| source <= bound),
                Shuffle::Butterfly => Some(own ^ operand).filter(|&source| source <= bound),
                Shuffle::Index => Some(own & segment | operand & !segment).filter(|&source| source <= bound),
            };
            let giver = source.unwrap_or(own) as usize;
            if members[lane] >> lane & 1 == 0 || (members[lane] as u32 & active) >> giver & 1 == 0 {
                return Err(format!("lane {lane} shuffles with lane {giver}, and one of them takes no part"));
            }
            self.registers[to][lane] = values[giver];
            in_range.inspect(|&predicate| self.registers[predicate][lane] = source.is_some().into());
        }
        Ok(())
    }

    /// Lanes `8m..8m + 8` give the rows of matrix `m`. Lane `4g + t` gets elements `2t` and `2t + 1` of row `g`.
    pub(super) fn load_matrices(
        &mut self,
        to: &[Register],
        from: Address,
        transposes: bool,
        block: &mut Block<'_>,
    ) -> Result<(), String> {
        let mut rows = [[0_u16; 8]; 32];
        for (lane, row) in rows[..8 * to.len()].iter_mut().enumerate() {
            let bytes = block.shared.access(self.index, self.locate(from, lane, 16)?.1 as usize, 16, Access::Read)?;
            *row = from_fn(|column| u16::from_le_bytes([bytes[2 * column], bytes[2 * column + 1]]));
        }
        for (&to, matrix) in to.iter().zip(rows.as_chunks::<8>().0) {
            let element = |row: usize, column: usize| {
                u64::from(if transposes { matrix[column][row] } else { matrix[row][column] })
            };
            self.set(
                to,
                ALL,
                &from_fn(|lane| element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16),
            );
        }
        Ok(())
    }

    /// Every fragment is made of 8 x 8 tiles, in which lane `4g + t` has elements `2t` and `2t + 1` of line `g`.
    pub(super) fn mma(&mut self, to: [Register; 4], a: [Register; 4], b: [Register; 2], sums: [Register; 4]) {
        let mut left = [[0.0; 16]; 16];
        let mut right = [[0.0; 8]; 16];
        let mut totals = [[0.0_f32; 8]; 16];
        let pair = |word: u64| [word << 16, word & 0xffff_0000].map(|bits| f32::from_bits(bits as u32));
        for lane in 0..32 {
            let line = lane / 4;
            let first = lane % 4 * 2;
            for tile in 0..4 {
                left[line + tile % 2 * 8][first + tile / 2 * 8..][..2]
                    .copy_from_slice(&pair(self.registers[a[tile]][lane]));
                totals[line + tile / 2 * 8][first + tile % 2] = f32::from_bits(self.registers[sums[tile]][lane] as u32);
            }
            for tile in 0..2 {
                [right[first + 8 * tile][line], right[first + 8 * tile + 1][line]] =
                    pair(self.registers[b[tile]][lane]);
            }
        }
        for (totals, left) in totals.iter_mut().zip(&left) {
            for (left, right) in left.iter().zip(&right) {
                *totals = from_fn(|column| totals[column] + left * right[column]);
            }
        }
        for (tile, to) in to.into_iter().enumerate() {
            self.set(
                to,
                ALL,
                &from_fn(|lane| totals[lane / 4 + tile / 2 * 8][lane % 4 * 2 + tile % 2].to_bits().into()),
            );
        }
    }
}
