//! Cutting a stream of bytes into a known number of KV blocks of a known size.

use hilt_executor::KvBlocks;

pub(super) struct BlockReader {
    blocks: Vec<Vec<u8>>,
    block_bytes: usize,
    filled: usize,
}

impl BlockReader {
    pub(super) fn new(count: usize, block_bytes: usize) -> Self {
        Self { blocks: vec![Vec::new(); count], block_bytes, filled: 0 }
    }

    pub(super) fn extend(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let block = self.blocks.get_mut(self.filled)?;
            let room = self.block_bytes - block.len();
            block.reserve_exact(room);
            block.extend_from_slice(bytes.split_off(..room.min(bytes.len()))?);
            self.filled += usize::from(block.len() == self.block_bytes);
        }
        Some(())
    }

    pub(super) fn finish(self) -> Option<KvBlocks> {
        (self.filled == self.blocks.len()).then(|| KvBlocks(self.blocks.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_cut_into_blocks_however_they_come_and_only_if_they_are_exactly_enough() {
        let cut = |len: u8, piece: usize| {
            let mut blocks = BlockReader::new(3, 4);
            Vec::from_iter(0..len).chunks(piece).try_for_each(|bytes| blocks.extend(bytes))?;
            blocks.finish()
        };
        for piece in 1..14 {
            assert_eq!(*cut(12, piece).unwrap().0, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]);
            assert_eq!([cut(0, piece), cut(11, piece), cut(13, piece)], [None, None, None]);
        }
    }
}
