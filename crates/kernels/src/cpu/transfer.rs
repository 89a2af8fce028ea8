//! Copies blocks out of the KV pool, and into it.
//!
//! A pool of 16-bit integers exchanges its blocks as f16, which holds the same numbers. So workers can hand off to each other
//! whichever of the two they compute on.

use super::entry::Entry;
use super::kv::{KvCache, PAGE, Pages, block_bytes};
use super::memory::Disjoint;
use super::pool::Pool;
use crate::{DeviceError, Dtype, KvIntegers, KvLayout};

impl KvCache {
    /// The bytes of a block that holds the layers of `group`. Those that the group does not use are zero.
    pub(crate) fn export(&self, pool: &Pool, group: usize, block: u32) -> Vec<u8> {
        let mut bytes = self.data.as_slice()[self.bytes_of(block)].to_vec();
        let [own, exchanged] = self.formats(group);
        if !self.is_converted() {
            for run in bytes.chunks_exact_mut(own.run_stride) {
                run[own.pages_in_run * own.pages.page_bytes..].fill(0);
            }
            return bytes;
        }
        let mut converted = vec![0; exchanged.runs * exchanged.run_stride];
        convert(pool, (&mut bytes, &own), (&mut converted, &exchanged));
        converted
    }

    pub(crate) fn import(&mut self, pool: &Pool, group: usize, block: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        let [own, exchanged] = self.formats(group);
        DeviceError::check_block_size(exchanged.runs * exchanged.run_stride, bytes)?;
        let range = self.bytes_of(block);
        let is_converted = self.is_converted();
        let block = &mut self.data.as_mut_slice()[range];
        if is_converted {
            convert(pool, (&mut bytes.to_vec(), &exchanged), (block, &own));
        } else {
            block.copy_from_slice(bytes);
        }
        Ok(())
    }

    fn is_converted(&self) -> bool {
        self.groups.integers().is_some_and(KvIntegers::is_exchanged_as_f16)
    }

    /// The format of a group's blocks in the pool, and that in which they are exchanged.
    fn formats(&self, group: usize) -> [BlockFormat; 2] {
        let latent = self.groups.latent();
        let format = |dtype: Dtype, integers: Option<KvIntegers>| {
            let layout = KvLayout { dtype, ..self.groups.layouts()[group] };
            let runs = layout.tokens_per_block / PAGE;
            let run_stride =
                self.groups.largest(|layout| block_bytes(KvLayout { dtype, ..layout }, integers, latent)) / runs;
            BlockFormat {
                pages: Pages::new(layout, integers, latent),
                runs,
                pages_in_run: layout.layers * layout.heads.kv,
                run_stride,
            }
        };
        let own = format(self.groups.layouts()[group].dtype, self.groups.integers());
        [own, if self.is_converted() { format(Dtype::F16, None) } else { own }]
    }
}

#[derive(Clone, Copy)]
struct BlockFormat {
    pages: Pages,
    runs: usize,
    pages_in_run: usize,
    run_stride: usize,
}

impl BlockFormat {
    fn page_start(&self, page: usize) -> usize {
        page / self.pages_in_run * self.run_stride + page % self.pages_in_run * self.pages.page_bytes
    }
}

fn convert(pool: &Pool, (from, from_format): (&mut [u8], &BlockFormat), (to, to_format): (&mut [u8], &BlockFormat)) {
    let (from, to) = (Disjoint::new(from), Disjoint::new(to));
    let dim = from_format.pages.dim;
    pool.run(from_format.runs * from_format.pages_in_run, 1, &|_, page| {
        for token in 0..PAGE {
            // SAFETY: each page belongs to one task.
            let [from, to] = [(from, from_format), (to, to_format)].map(|(memory, format)| unsafe {
                Entry::new(memory, &format.pages, format.page_start(page.start), token)
            });
            let [key, value] = from.load();
            to.store(&key[..dim], &value[..dim]);
        }
    });
}
