//! Moves entries of the prefix cache between the device, host memory and the disk.
//!
//! An entry is one group's block, or a snapshot of recurrent state. `cache/tiers.rs` decides what goes where. The copies to and from
//! the device are made here, on the engine's thread, between steps.

mod disk;
mod files;
mod origin;

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hilt_kernels::{Device, DeviceError};

use self::disk::{Command, Disk, Reply};
use self::files::{CacheFolder, Found, file_bytes};
use super::cache::{BlockKey, KvManager};
use super::config::DiskCache;
use super::runner::ModelRunner;
use crate::error::StartError;
use crate::model::{Checkpoint, ModelSpec};

/// About the most bytes that wait to be written to the disk, and the most that have been read and wait for the engine.
const QUEUE_BYTES: usize = 64 << 20;
/// If the disk gives nothing for this long, waiting sequences compute their prompts instead.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// While there are steps to run, saving takes at most this share of their time.
const SAVING_SHARE: f64 = 0.05;
/// While there are none, the engine looks for new requests this often.
const IDLE_SAVING_TIME: Duration = Duration::from_millis(2);

/// The folder of a disk cache, with what was found there.
pub(super) struct OpenedDisk {
    folder: CacheFolder,
    found: Vec<Found>,
    max_bytes: u64,
}

impl OpenedDisk {
    /// A path that cannot be a folder of this user's is an error. A disk that is full or failing only means no disk cache.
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
    /// The most writes that the disk may have yet to finish.
    max_pending_writes: usize,
    /// While reads are outstanding, since when the disk has given nothing.
    waiting_since: Option<Instant>,
    /// The seconds that saving may take now. It goes below zero when a copy takes longer than there was.
    saving_credit: f64,
}

impl Offloader {
    /// Gives the cache its lower tiers. `None` if it is to have none.
    pub(super) fn start<D: Device>(
        host_bytes: u64,
        opened: Option<OpenedDisk>,
        (model, checkpoint): (&ModelSpec, &Checkpoint),
        runner: &ModelRunner<D>,
        cache: &mut KvManager,
    ) -> Result<Option<Self>, StartError> {
        if host_bytes == 0 && opened.is_none() {
            return Ok(None);
        }
        cache.add_lower_tiers(host_bytes, opened.as_ref().map_or(0, |opened| opened.max_bytes));
        let queue_len = (QUEUE_BYTES / runner.largest_entry_bytes()).clamp(2, 1024);
        let mut disk = None;
        if let Some(OpenedDisk { folder, found, .. }) = opened {
            cache.set_origin(origin::origin(model, checkpoint, &runner.describe_kv())?);
            tracing::info!("the disk cache has {} entries", found.len());
            for entry in found {
                for evicted in cache.lower_tiers().add_to_disk(entry.key, entry.file_bytes) {
                    folder.remove(evicted);
                }
            }
            let no_thread = |error| DeviceError::Fault(format!("could not start the disk cache's thread: {error}"));
            disk = Some(Disk::start(folder, queue_len).map_err(no_thread)?);
        }
        Ok(Some(Self { disk, max_pending_writes: queue_len, waiting_since: None, saving_credit: 0.0 }))
    }

    /// Asks for what sequences have begun to wait for, and puts on the device what has come. No step may be planned and unsubmitted.
    pub(super) fn load<D: Device>(
        &mut self,
        cache: &mut KvManager,
        runner: &mut ModelRunner<D>,
    ) -> Result<(), DeviceError> {
        // The bytes are all found first, since putting one on the device may evict another from the host.
        let mut from_host = Vec::new();
        for key in cache.lower_tiers().take_wanted() {
            match (cache.lower_tiers().in_host(key), &self.disk) {
                (Some(bytes), _) => from_host.push((key, bytes)),
                (None, Some(disk)) => {
                    disk.send(Command::Read { key, len: runner.entry_bytes(key) });
                    self.waiting_since.get_or_insert_with(Instant::now);
                }
                (None, None) => cache.lower_tiers().stop_loading(key),
            }
        }
        for (key, bytes) in from_host {
            self.put_on_device(cache, runner, key, &bytes)?;
        }

        // The disk's thread goes on reading meanwhile, so this takes only a queue's worth, to let a step run.
        for _ in 0..self.max_pending_writes {
            let Some(reply) = self.disk.as_ref().and_then(|disk| disk.replies.try_recv().ok()) else { break };
            self.waiting_since = Some(Instant::now());
            match reply {
                Reply::Read(key, Some(bytes)) => self.put_on_device(cache, runner, key, &bytes)?,
                Reply::Read(key, None) | Reply::Missing(key) => cache.lower_tiers().lose_on_disk(key),
                Reply::Written { key, is_stored } => {
                    cache.lower_tiers().pending_writes -= 1;
                    if !is_stored {
                        cache.lower_tiers().lose_on_disk(key);
                    }
                }
            }
        }
        if self.waiting_since.is_some_and(|since| since.elapsed() > READ_TIMEOUT) && cache.lower_tiers().is_loading() {
            tracing::warn!("the disk cache has not answered for {READ_TIMEOUT:?}, so prompts are computed again");
            cache.lower_tiers().give_up_loading();
        }
        if !cache.lower_tiers().is_loading() {
            self.waiting_since = None;
        }
        Ok(())
    }

    fn put_on_device<D: Device>(
        &mut self,
        cache: &mut KvManager,
        runner: &mut ModelRunner<D>,
        key: BlockKey,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        let Some(block) = cache.place_loaded(key) else { return Ok(()) };
        self.save_evicted(cache, runner)?;
        runner.import_entry(key, block, bytes)
    }

    /// Copies out what has been evicted from the device. This must come before anything is written in its place.
    pub(super) fn save_evicted<D: Device>(
        &mut self,
        cache: &mut KvManager,
        runner: &mut ModelRunner<D>,
    ) -> Result<(), DeviceError> {
        for (key, block) in cache.take_evictions() {
            let len = runner.entry_bytes(key);
            let is_for_host = cache.lower_tiers().host_wants(key, len);
            let is_for_disk = self.has_room_to_write(cache) && cache.lower_tiers().disk_wants(key, file_bytes(len));
            if !is_for_host && !is_for_disk {
                continue;
            }
            let bytes = Arc::new(runner.export_entry(key, block)?);
            if is_for_disk {
                self.write(cache, key, Arc::clone(&bytes));
            }
            if is_for_host {
                cache.lower_tiers().add_to_host(key, bytes);
            }
        }
        Ok(())
    }

    /// Saves to the disk some of what sequences have left on the device. `step_time` is that of the step just run, if there was one.
    /// False if it had to stop because the disk is behind, or has nothing left to save.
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
            let Some(key) = self.has_room_to_write(cache).then(|| cache.lower_tiers().next_unsaved()).flatten() else {
                return Ok(false);
            };
            self.save_entry(cache, runner, key)?;
            self.saving_credit -= started.elapsed().as_secs_f64();
        }
        Ok(true)
    }

    fn save_entry<D: Device>(
        &mut self,
        cache: &mut KvManager,
        runner: &mut ModelRunner<D>,
        key: BlockKey,
    ) -> Result<(), DeviceError> {
        let Some(disk) = &self.disk else { return Ok(()) };
        if cache.lower_tiers().touch_on_disk(key) {
            disk.send(Command::Touch(key));
            return Ok(());
        }
        if !cache.lower_tiers().disk_wants(key, file_bytes(runner.entry_bytes(key))) {
            return Ok(());
        }
        let on_device = cache.find(key);
        let bytes = match (cache.lower_tiers().in_host(key), on_device) {
            (Some(bytes), _) => bytes,
            (None, Some(block)) => Arc::new(runner.export_entry(key, block)?),
            (None, None) => return Ok(()),
        };
        self.write(cache, key, bytes);
        Ok(())
    }

    fn has_room_to_write(&self, cache: &mut KvManager) -> bool {
        self.disk.is_some() && cache.lower_tiers().pending_writes < self.max_pending_writes
    }

    fn write(&self, cache: &mut KvManager, key: BlockKey, bytes: Arc<Vec<u8>>) {
        let Some(disk) = &self.disk else { return };
        let tiers = cache.lower_tiers();
        for evicted in tiers.add_to_disk(key, file_bytes(bytes.len())) {
            disk.send(Command::Remove(evicted));
        }
        tiers.pending_writes += 1;
        disk.send(Command::Write(key, bytes));
    }

    /// Waits until the disk has written what it has been handed.
    pub(super) fn finish(self) {
        if let Some(disk) = self.disk {
            disk.finish();
        }
    }
}
