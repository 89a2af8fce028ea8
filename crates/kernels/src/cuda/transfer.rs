//! Exports and imports of KV blocks and recurrent states, many at a time, through pinned memory.
//!
//! The copies go on the steps' own stream, so they come after every step that has been submitted.

use std::ops::Range;

use super::Cuda;
use super::driver::{Gpu, Pinned, Ptr};
use super::kv::KvCache;
use crate::{DeviceError, KvEntry};

/// The most that is copied with one wait. It bounds the pinned memory, which the system cannot page out.
const BATCH_BYTES: usize = 128 << 20;

/// Two pinned buffers, of which the host works on one while the other is copied. They grow as they are needed.
#[derive(Default)]
pub(super) struct Staging([Option<Pinned>; 2]);

impl Staging {
    /// Returns the next buffer in the rotation, with room for `len` bytes.
    fn take_turn(&mut self, gpu: &Gpu, len: usize) -> Result<&mut Pinned, DeviceError> {
        self.0.swap(0, 1);
        let buffer = &mut self.0[0];
        buffer.take_if(|pinned| pinned.len() < len);
        match buffer {
            Some(pinned) => Ok(pinned),
            None => Ok(buffer.insert(gpu.pinned(len.next_power_of_two())?)),
        }
    }

    fn latest(&mut self) -> &mut Pinned {
        self.0[0].as_mut().expect("it has had a turn")
    }

    fn previous(&mut self) -> &mut Pinned {
        self.0[1].as_mut().expect("it has had a turn")
    }
}

/// One entry's copy between the device and a pinned buffer.
struct Transfer {
    on_device: Ptr<u8>,
    /// Its place in the buffer.
    staged: Range<usize>,
    /// How many of the entry's bytes are in use. The rest of a small group's block may hold another request's KV.
    own_len: usize,
}

/// Divides the entries, in order, into batches that each fit a buffer. An entry that is larger is a batch by itself.
fn batches(kv: &KvCache, entries: impl Iterator<Item = KvEntry>) -> Vec<Vec<Transfer>> {
    let mut batches: Vec<Vec<Transfer>> = Vec::new();
    for entry in entries {
        let (on_device, len) = match entry {
            KvEntry::Block(block) | KvEntry::GroupBlock { block, .. } => kv.bytes_of(block),
            KvEntry::State(slot) => kv.states.bytes_of(slot),
        };
        let own_len = match entry {
            KvEntry::GroupBlock { group, .. } => KvCache::bytes_used(kv.groups.layouts()[group], &kv.groups),
            KvEntry::Block(_) | KvEntry::State(_) => len,
        };
        let batch = match batches.last_mut() {
            Some(batch) if staged_len(batch) + len <= BATCH_BYTES => batch,
            _ => batches.push_mut(Vec::new()),
        };
        let start = staged_len(batch);
        batch.push(Transfer { on_device, staged: start..start + len, own_len });
    }
    batches
}

fn staged_len(batch: &[Transfer]) -> usize {
    batch.last().map_or(0, |transfer| transfer.staged.end)
}

/// Waits for a batch to arrive in its buffer, and appends the bytes of each of its entries.
fn unpack(batch: &[Transfer], pinned: &mut Pinned, exported: &mut Vec<Vec<u8>>) -> Result<(), DeviceError> {
    let arrived = pinned.bytes()?;
    for Transfer { staged, own_len, .. } in batch {
        let bytes = exported.push_mut(arrived[staged.clone()].to_vec());
        bytes[*own_len..].fill(0);
    }
    Ok(())
}

impl Cuda {
    /// Waits once for each batch. The host unpacks one batch while the next is copied.
    pub(super) fn copy_out(&mut self, kv: &KvCache, entries: &[KvEntry]) -> Result<Vec<Vec<u8>>, DeviceError> {
        self.flush()?;
        let batches = batches(kv, entries.iter().copied());
        let mut exported = Vec::with_capacity(entries.len());
        for (index, batch) in batches.iter().enumerate() {
            let pinned = self.staging.take_turn(&self.gpu, staged_len(batch))?;
            for transfer in batch {
                pinned.fetch_part(transfer.on_device, transfer.staged.clone())?;
            }
            if index > 0 {
                unpack(&batches[index - 1], self.staging.previous(), &mut exported)?;
            }
        }
        if let Some(last) = batches.last() {
            unpack(last, self.staging.latest(), &mut exported)?;
        }
        Ok(exported)
    }

    pub(super) fn copy_one_out(&mut self, kv: &KvCache, entry: KvEntry) -> Result<Vec<u8>, DeviceError> {
        Ok(self.copy_out(kv, &[entry])?.remove(0))
    }

    /// Only queues the copies. It waits if a buffer still holds the batch before the last.
    pub(super) fn copy_in(&mut self, kv: &KvCache, entries: &[(KvEntry, &[u8])]) -> Result<(), DeviceError> {
        self.flush()?;
        let mut sources = entries.iter().map(|&(_, bytes)| bytes);
        for batch in batches(kv, entries.iter().map(|&(entry, _)| entry)) {
            let pinned = self.staging.take_turn(&self.gpu, staged_len(&batch))?;
            let buffer = pinned.bytes()?;
            for (transfer, bytes) in batch.iter().zip(&mut sources) {
                DeviceError::check_block_size(transfer.staged.len(), bytes)?;
                buffer[transfer.staged.clone()].copy_from_slice(bytes);
            }
            for transfer in batch {
                pinned.send_part(transfer.on_device, transfer.staged)?;
            }
        }
        Ok(())
    }
}
