//! TMA's copies to shared memory, plain or through a tensor map. They read at once, and land when waited for.

use super::Block;
use super::warp::Warp;
use crate::ptx::{Address, PARAMETER_WINDOW, Register};
use crate::tensor_map::{Tiles, swizzle};

impl Warp {
    pub(super) fn copy_bulk(
        &self,
        [to, from, mbarrier]: [Address; 3],
        len: Register,
        lane: usize,
        block: &mut Block<'_>,
    ) -> Result<(), String> {
        let from = self.locate(from, lane, 16)?.1;
        let len = self.registers[len][lane] as u32 as usize;
        if len == 0 || !len.is_multiple_of(16) {
            return Err(format!("misaligned: a bulk copy of {len} bytes"));
        }
        let mut bytes = vec![0; len];
        block.global.load(from, &mut bytes, self.is_early(lane))?;
        block.shared.copy_bulk(
            self.index,
            self.locate(mbarrier, lane, 8)?.1 as usize,
            self.locate(to, lane, 16)?.1 as usize,
            bytes,
        )
    }

    pub(super) fn copy_tensor(
        &self,
        [to, mbarrier]: [Address; 2],
        (map, corner): (Register, [Register; 2]),
        lane: usize,
        block: &mut Block<'_>,
    ) -> Result<(), String> {
        let offset = self.registers[map][lane].wrapping_sub(PARAMETER_WINDOW) as usize;
        let map = block.parameters.get(offset..).and_then(<[u8]>::first_chunk).filter(|_| offset.is_multiple_of(64));
        let Tiles { address, element, sizes, stride, box_sizes: [width, height], is_swizzled } =
            Tiles::decode(map.ok_or("a tensor map must be a parameter, aligned to 64 bytes")?)?;
        // Hardware takes 128 for a swizzled box too, and then starts within the pattern, which no kernel means.
        let to = self.locate(to, lane, if is_swizzled { 1024 } else { 128 })?.1 as usize;
        let [left, top] = corner.map(|register| i64::from(self.registers[register][lane] as i32));
        if left * element as i64 % 16 != 0 {
            return Err(format!("misaligned: a box from column {left}"));
        }

        let mut bytes = vec![0; width * height * element];
        let columns = left.max(0)..(left + width as i64).min(sizes[0] as i64);
        for (row, out) in (top..).zip(bytes.chunks_mut(width * element)) {
            if (0..sizes[1] as i64).contains(&row) && !columns.is_empty() {
                let inside = (columns.start - left) as usize * element..(columns.end - left) as usize * element;
                let from = address + row as u64 * stride + columns.start as u64 * element as u64;
                block.global.load(from, &mut out[inside], self.is_early(lane))?;
            }
        }
        if is_swizzled {
            bytes = (0..bytes.len()).step_by(16).flat_map(|at| &bytes[swizzle(at)..][..16]).copied().collect();
        }
        block.shared.copy_bulk(self.index, self.locate(mbarrier, lane, 8)?.1 as usize, to, bytes)
    }
}
