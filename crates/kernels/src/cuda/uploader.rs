//! Packs weights on several threads, while those that were packed before are copied to the GPU.

use std::io;
use std::sync::LazyLock;

use super::driver::{Gpu, Pinned, Ptr};
use crate::DeviceError;

/// About how much goes up in one copy.
const UPLOAD_BYTES: usize = 32 << 20;
/// The least that a thread packs, and then the most threads.
const MIN_THREAD_BYTES: usize = 1 << 19;
const MAX_THREADS: usize = 16;

/// Fills a buffer with whole pieces of a matrix, starting at the given piece. The buffer has stale contents.
pub(super) type Pack<'a> = dyn Fn(usize, &mut [u8]) -> io::Result<()> + Sync + 'a;

/// Two pinned buffers, of which one is filled while the other is copied.
#[derive(Default)]
pub(super) struct Uploader([Option<Pinned>; 2]);

impl Uploader {
    /// Writes `pieces` pieces of `piece_bytes` each, from `to` on.
    pub(super) fn send(
        &mut self,
        gpu: &Gpu,
        to: Ptr<u8>,
        pieces: usize,
        piece_bytes: usize,
        pack: &Pack<'_>,
    ) -> Result<(), DeviceError> {
        let at_once = UPLOAD_BYTES.div_ceil(piece_bytes);
        for first in (0..pieces).step_by(at_once) {
            let len = at_once.min(pieces - first) * piece_bytes;
            self.0.swap(0, 1);
            let pinned = match &mut self.0[0] {
                Some(pinned) if pinned.len() >= len => pinned,
                slot => slot.insert(gpu.pinned(len)?),
            };
            pack_in_parallel(pack, first, piece_bytes, &mut pinned.bytes()?[..len])?;
            pinned.send(to.add(first * piece_bytes), len)?;
        }
        Ok(())
    }
}

fn pack_in_parallel(pack: &Pack<'_>, first_piece: usize, piece_bytes: usize, packed: &mut [u8]) -> io::Result<()> {
    static THREADS: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS));
    let pieces_per_thread = packed.len().div_ceil(*THREADS).max(MIN_THREAD_BYTES).div_ceil(piece_bytes);
    let pack_share = |(share, packed)| pack(first_piece + share * pieces_per_thread, packed);
    let mut shares = packed.chunks_mut(pieces_per_thread * piece_bytes).enumerate();
    std::thread::scope(|scope| {
        let own = shares.next();
        let others: Vec<_> = shares.map(|share| scope.spawn(move || pack_share(share))).collect();
        own.map_or(Ok(()), pack_share)?;
        others.into_iter().try_for_each(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
