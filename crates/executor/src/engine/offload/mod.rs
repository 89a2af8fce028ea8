//! Moves entries of the prefix cache between the device, host memory and the disk.
//!
//! An entry is one group's block, or a snapshot of recurrent state. `cache/tiers.rs` decides what goes where. The copies to and from
//! the device are made here, on the engine's thread, between steps. They go in batches, since a GPU waits once for each.

mod disk;
mod files;
mod origin;

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hilt_kernels::{Device, DeviceError, memory_left};

use self::disk::{Disk, Reply};
use self::files::{CacheFolder, Found, file_bytes};
pub(super) use self::origin::ModelFiles;
use super::cache::{BlockId, BlockKey, KvManager};
use super::config::DiskCache;
use super::runner::ModelRunner;
use crate::error::StartError;

/// While there are steps to run, saving takes at most this share of their time.
const SAVING_SHARE: f64 = 0.05;
/// While the engine is idle and saving, it checks for new requests this often.
const IDLE_SAVING_TIME: Duration = Duration::from_millis(2);
/// The approximate limit on bytes copied from the device in one batch. A batch cannot be interrupted, so this bounds
/// the stall that it causes.
const SAVING_BATCH_BYTES: usize = 16 << 20;

/// The folder of a disk cache, with what was found there.
pub(super) struct OpenedDisk {
    folder: CacheFolder,
    found: Vec<Found>,
    max_bytes: u64,
}

impl OpenedDisk {
    /// Fails if the path cannot be a folder of this user's. A full or failing disk only disables the disk cache.
    pub(super) fn open(DiskCache { path, max_bytes }: &DiskCache) -> Result<Option<Self>, StartError> {
        let error = match CacheFolder::open(path) {
            Ok((folder, found)) => return Ok(Some(Self { folder, found, max_bytes: *max_bytes })),
            Err(error) => error,
        };
        let message = format!("disk_cache.path {} cannot be used as a folder: {error}", path.display());
        if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotADirectory | ErrorKind::PermissionDenied) {
            return Err(StartError::Config(message));
        }
        tracing::warn!("{message}; there will be no disk cache");
        Ok(None)
    }
}

pub(super) struct Offloader {
    disk: Option<Disk>,
    /// The remaining time budget for saving, in seconds. It goes negative when a copy overruns the budget.
    saving_credit: f64,
}

impl Offloader {
    /// Adds the lower tiers to the cache. Returns `None` if there are none to add.
    pub(super) fn start<D: Device>(
        host_bytes: u64,
        opened: Option<OpenedDisk>,
        model: ModelFiles<'_>,
        runner: &ModelRunner<D>,
        cache: &mut KvManager,
    ) -> Result<Option<Self>, StartError> {
        if host_bytes == 0 && opened.is_none() {
            return Ok(None);
        }
        cache.add_lower_tiers(host_bytes, opened.as_ref().map_or(0, |opened| opened.max_bytes));
        if memory_left().is_some_and(|bytes| host_bytes > bytes as u64) {
            tracing::warn!(
                "host_cache_size is more than the memory that is left, so the process may be killed as it fills"
            );
        }
        let mut disk = None;
        if let Some(OpenedDisk { folder, found, .. }) = opened {
            cache.set_origin(origin::origin(model, &runner.kv_description)?);
            tracing::info!("the disk cache has {} entries", found.len());
            for entry in found {
                for evicted in cache.lower_tiers().add_to_disk(entry.key, entry.file_bytes) {
                    folder.remove(evicted);
                }
            }
            let no_thread = |error| DeviceError::Fault(format!("could not start the disk cache's thread: {error}"));
            disk = Some(Disk::start(folder).map_err(no_thread)?);
        }
        Ok(Some(Self { disk, saving_credit: 0.0 }))
    }

    /// Requests the entries that sequences have begun to wait for, and copies those that have arrived to the device.
    /// Must not be called between planning a step and submitting it.
    pub(super) fn load<D: Device>(
        &mut self,
        cache: &mut KvManager,
        runner: &mut ModelRunner<D>,
    ) -> Result<(), DeviceError> {
        // Collect all the bytes first, since placing one entry on the device may evict another from host memory.
        let mut arrived = Vec::new();
        for key in cache.lower_tiers().take_wanted() {
            match (cache.lower_tiers().in_host(key), &mut self.disk) {
                (Some(bytes), _) => arrived.push((key, bytes)),
                (None, Some(disk)) if !disk.is_stalled() => disk.read(key, runner.entry_bytes(key)),
                (None, _) => cache.lower_tiers().stop_loading(key),
            }
        }
        while let Some(reply) = self.disk.as_mut().and_then(Disk::take_reply) {
            match reply {
                Reply::Read { key, bytes: Some(bytes), .. } => arrived.push((key, Arc::new(bytes))),
                Reply::Read { key, bytes: None, .. } | Reply::Missing(key) => cache.lower_tiers().lose_on_disk(key),
                Reply::Written { key, is_stored, .. } => {
                    cache.lower_tiers().pending_writes -= 1;
                    if !is_stored {
                        cache.lower_tiers().lose_on_disk(key);
                    }
                }
            }
        }
        self.put_on_device(cache, runner, &arrived)?;
        // More reads are sent only now, so the loop above ends after a queue's worth, and lets a step run.
        if let Some(disk) = &mut self.disk {
            disk.send_reads();
            if disk.notice_stall() {
                cache.lower_tiers().give_up_loading();
            }
        }
        Ok(())
    }

    fn put_on_device<D: Device>(
        &mut self,
        cache: &mut KvManager,
        runner: &mut ModelRunner<D>,
        arrived: &[(BlockKey, Arc<Vec<u8>>)],
    ) -> Result<(), DeviceError> {
        let mut evictions = Vec::new();
        let mut imports = Vec::new();
        let mut placed = HashSet::new();
        for (key, bytes) in arrived {
            let Some(block) = cache.place_loaded(*key) else { continue };
            // In a small pool one entry may evict another of this batch, whose bytes are not on the device yet.
            evictions.extend(cache.take_evictions().into_iter().filter(|(evicted, _)| !placed.contains(evicted)));
            placed.insert(*key);
            imports.push((runner.entry(*key, block), &bytes[..]));
        }
        self.save_evictions(cache, runner, evictions)?;
        runner.import_entries(&imports)
    }

    /// Copies evicted entries off the device. This must happen before anything overwrites them.
    pub(super) fn save_evicted<D: Device>(
        &mut self,
        cache: &mut KvManager,
        runner: &mut ModelRunner<D>,
    ) -> Result<(), DeviceError> {
        let evictions = cache.take_evictions();
        self.save_evictions(cache, runner, evictions)
    }

    fn save_evictions<D: Device>(
        &mut self,
        cache: &mut KvManager,
        runner: &mut ModelRunner<D>,
        evictions: Vec<(BlockKey, BlockId)>,
    ) -> Result<(), DeviceError> {
        let mut room_on_disk = self.room_to_write();
        let mut entries = Vec::new();
        let mut destinations = Vec::new();
        for (key, block) in evictions {
            let len = runner.entry_bytes(key);
            let tiers = cache.lower_tiers();
            let is_for_host = tiers.host_wants(key, len);
            let is_for_disk = room_on_disk > 0 && tiers.is_unsaved(key) && tiers.disk_wants(key, file_bytes(len));
            if is_for_disk {
                room_on_disk = room_on_disk.saturating_sub(len);
            }
            if is_for_host || is_for_disk {
                entries.push(runner.entry(key, block));
                destinations.push((key, is_for_host, is_for_disk));
            }
        }

        for ((key, is_for_host, is_for_disk), bytes) in destinations.into_iter().zip(runner.export_entries(&entries)?) {
            let bytes = Arc::new(bytes);
            if is_for_disk {
                self.write(cache, key, Arc::clone(&bytes));
            }
            if is_for_host {
                cache.lower_tiers().add_to_host(key, bytes);
            }
        }
        Ok(())
    }

    /// Saves to disk some of the entries that sequences have left on the device. `step_time` is the duration of the
    /// step just run, if any. Returns false if it stopped because the disk is behind or nothing is left to save.
    pub(super) fn save<D: Device>(
        &mut self,
        cache: &mut KvManager,
        runner: &mut ModelRunner<D>,
        step_time: Option<Duration>,
    ) -> Result<bool, DeviceError> {
        self.saving_credit = match step_time {
            Some(time) => self.saving_credit.min(0.0) + SAVING_SHARE * time.as_secs_f64(),
            None => IDLE_SAVING_TIME.as_secs_f64(),
        };
        while self.saving_credit > 0.0 {
            let started = Instant::now();
            if self.room_to_write() == 0 || !self.save_batch(cache, runner)? {
                return Ok(false);
            }
            self.saving_credit -= started.elapsed().as_secs_f64();
        }
        Ok(true)
    }

    /// Saves the entries that are next in line, and keeps their order. False if there were none.
    fn save_batch<D: Device>(
        &mut self,
        cache: &mut KvManager,
        runner: &mut ModelRunner<D>,
    ) -> Result<bool, DeviceError> {
        let mut room = self.room_to_write().min(SAVING_BATCH_BYTES);
        let mut keys = Vec::new();
        while room > 0
            && let Some(key) = cache.lower_tiers().next_unsaved()
        {
            room = room.saturating_sub(runner.entry_bytes(key));
            keys.push(key);
        }

        let mut exported_keys = Vec::new();
        let mut entries = Vec::new();
        for &key in &keys {
            let tiers = cache.lower_tiers();
            let needs_export =
                tiers.disk_wants(key, file_bytes(runner.entry_bytes(key))) && tiers.in_host(key).is_none();
            if needs_export && let Some(block) = cache.find(key) {
                exported_keys.push(key);
                entries.push(runner.entry(key, block));
            }
        }
        let mut exported: HashMap<_, _> = exported_keys.into_iter().zip(runner.export_entries(&entries)?).collect();
        for &key in &keys {
            let bytes = exported.remove(&key).map(Arc::new).or_else(|| cache.lower_tiers().in_host(key));
            self.save_entry(cache, key, bytes);
        }
        Ok(!keys.is_empty())
    }

    /// Marks an entry as used if the disk has it, and otherwise writes its bytes if there are any.
    fn save_entry(&mut self, cache: &mut KvManager, key: BlockKey, bytes: Option<Arc<Vec<u8>>>) {
        let Some(disk) = &self.disk else { return };
        let tiers = cache.lower_tiers();
        if tiers.touch_on_disk(key) {
            disk.touch(key);
        } else if let Some(bytes) = bytes.filter(|bytes| tiers.disk_wants(key, file_bytes(bytes.len()))) {
            self.write(cache, key, bytes);
        }
    }

    fn room_to_write(&self) -> usize {
        self.disk.as_ref().map_or(0, Disk::room_to_write)
    }

    fn write(&mut self, cache: &mut KvManager, key: BlockKey, bytes: Arc<Vec<u8>>) {
        let Some(disk) = &mut self.disk else { return };
        let tiers = cache.lower_tiers();
        for evicted in tiers.add_to_disk(key, file_bytes(bytes.len())) {
            disk.remove(evicted);
        }
        tiers.pending_writes += 1;
        disk.write(key, bytes);
    }

    /// Waits until the disk has written what it has been handed.
    pub(super) fn finish(self) {
        if let Some(disk) = self.disk {
            disk.finish();
        }
    }
}
