//! The thread that reads and writes the disk cache, so that the engine never waits for a disk.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::files::CacheFolder;
use crate::engine::cache::BlockKey;

/// The approximate limit on bytes waiting to be written. The same limit applies to bytes being read or waiting for the
/// engine to collect them.
const QUEUE_BYTES: usize = 128 << 20;
/// If the disk does not reply for this long, the engine stops waiting for it until it replies again.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Commands are carried out in order, so an entry can be read as soon as its write has been sent.
enum Command {
    Read { key: BlockKey, len: usize },
    Write(BlockKey, Arc<Vec<u8>>),
    Touch(BlockKey),
    Remove(BlockKey),
}

pub(super) enum Reply {
    /// `bytes` is `None` if it could not be read.
    Read {
        key: BlockKey,
        len: usize,
        bytes: Option<Vec<u8>>,
    },
    Written {
        key: BlockKey,
        len: usize,
        is_stored: bool,
    },
    /// An entry that was to be touched is no longer there.
    Missing(BlockKey),
}

/// The engine's handle to the disk thread.
pub(super) struct Disk {
    commands: Sender<Command>,
    replies: Receiver<Reply>,
    thread: JoinHandle<()>,
    /// Reads for which the queue has no room yet, each with its length.
    unsent_reads: VecDeque<(BlockKey, usize)>,
    /// The sizes of the reads and of the writes whose replies have not been taken.
    reading_bytes: usize,
    writing_bytes: usize,
    /// When the disk thread last replied, or was sent a read while it had none outstanding.
    last_heard: Instant,
    is_stalled: bool,
}

impl Disk {
    pub(super) fn start(folder: CacheFolder) -> io::Result<Self> {
        let (commands, received) = mpsc::channel();
        let (sender, replies) = mpsc::channel();
        let builder = std::thread::Builder::new().name("hilt-disk-cache".into());
        Ok(Self {
            commands,
            replies,
            thread: builder.spawn(move || serve(&folder, &received, &sender))?,
            unsent_reads: VecDeque::new(),
            reading_bytes: 0,
            writing_bytes: 0,
            last_heard: Instant::now(),
            is_stalled: false,
        })
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// Queues a read, which [`send_reads`](Self::send_reads) starts.
    pub(super) fn read(&mut self, key: BlockKey, len: usize) {
        self.unsent_reads.push_back((key, len));
    }

    pub(super) fn send_reads(&mut self) {
        if self.reading_bytes == 0 {
            self.last_heard = Instant::now();
        }
        while self.reading_bytes < QUEUE_BYTES
            && let Some((key, len)) = self.unsent_reads.pop_front()
        {
            self.reading_bytes += len;
            self.send(Command::Read { key, len });
        }
    }

    /// Returns true when the disk is first found to be stalled, and then drops the unsent reads.
    pub(super) fn notice_stall(&mut self) -> bool {
        if self.is_stalled || self.reading_bytes == 0 || self.last_heard.elapsed() < READ_TIMEOUT {
            return false;
        }
        tracing::warn!("the disk cache has given nothing for {READ_TIMEOUT:?}, and is not read until it does");
        self.is_stalled = true;
        self.unsent_reads.clear();
        true
    }

    /// How many more bytes of writes may be sent now. The last write may exceed this.
    pub(super) fn room_to_write(&self) -> usize {
        QUEUE_BYTES.saturating_sub(self.writing_bytes)
    }

    pub(super) fn write(&mut self, key: BlockKey, bytes: Arc<Vec<u8>>) {
        self.writing_bytes += bytes.len();
        self.send(Command::Write(key, bytes));
    }

    /// Marks an entry as just used.
    pub(super) fn touch(&self, key: BlockKey) {
        if !self.is_stalled {
            self.send(Command::Touch(key));
        }
    }

    pub(super) fn remove(&self, key: BlockKey) {
        self.send(Command::Remove(key));
    }

    /// The next reply, if one has come.
    pub(super) fn take_reply(&mut self) -> Option<Reply> {
        let reply = self.replies.try_recv().ok()?;
        self.last_heard = Instant::now();
        self.is_stalled = false;
        match reply {
            Reply::Read { len, .. } => self.reading_bytes -= len,
            Reply::Written { len, .. } => self.writing_bytes -= len,
            Reply::Missing(_) => {}
        }
        Some(reply)
    }

    fn send(&self, command: Command) {
        // If the thread has died, reads time out and writes are lost.
        let _ = self.commands.send(command);
    }

    /// Waits until the commands already sent are done, unless the disk is stalled.
    pub(super) fn finish(self) {
        drop(self.commands);
        if !self.is_stalled {
            let _ = self.thread.join();
        }
    }
}

fn serve(folder: &CacheFolder, commands: &Receiver<Command>, replies: &Sender<Reply>) {
    // A disk that fails for one entry is likely to fail for thousands, so few failures are logged. A metric counts them all.
    let mut last_warning: Option<Instant> = None;
    let mut warn = |verb: &str, key: BlockKey, error: &io::Error| {
        if last_warning.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
            last_warning = Some(Instant::now());
            let file = folder.path(key);
            tracing::warn!("the disk cache could not {verb} {}, which will be computed again: {error}", file.display());
        }
    };
    for command in commands {
        let reply = match command {
            Command::Read { key, len } => {
                let read = folder.read(key, len).inspect_err(|error| warn("read", key, error));
                Reply::Read { key, len, bytes: read.inspect_err(|_| folder.remove(key)).ok() }
            }
            Command::Write(key, bytes) => {
                let written = folder.write(key, &bytes).inspect_err(|error| warn("write", key, error));
                Reply::Written { key, len: bytes.len(), is_stored: written.is_ok() }
            }
            Command::Touch(key) => match folder.touch(key) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Reply::Missing(key),
                _ => continue,
            },
            Command::Remove(key) => {
                folder.remove(key);
                continue;
            }
        };
        // The engine may have ended, and the remaining writes are still worth doing.
        let _ = replies.send(reply);
    }
}
