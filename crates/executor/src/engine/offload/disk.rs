//! The thread that reads and writes the disk cache, so that the engine never waits for a disk.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::files::CacheFolder;
use crate::engine::cache::BlockKey;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Commands are carried out in order, so an entry can be read as soon as its write has been sent.
pub(super) enum Command {
    Read { key: BlockKey, len: usize },
    Write(BlockKey, Arc<Vec<u8>>),
    Touch(BlockKey),
    Remove(BlockKey),
}

pub(super) enum Reply {
    /// `None` if it could not be read.
    Read(BlockKey, Option<Vec<u8>>),
    Written {
        key: BlockKey,
        is_stored: bool,
    },
    /// An entry that was to be touched is no longer there.
    Missing(BlockKey),
}

pub(super) struct Disk {
    commands: Sender<Command>,
    pub(super) replies: Receiver<Reply>,
    thread: JoinHandle<()>,
}

impl Disk {
    /// The thread waits once this many replies have not been taken, which bounds the memory of what it has read.
    pub(super) fn start(folder: CacheFolder, max_replies: usize) -> io::Result<Self> {
        let (commands, received) = mpsc::channel();
        let (sender, replies) = mpsc::sync_channel(max_replies);
        let thread = std::thread::Builder::new()
            .name("hilt-disk-cache".into())
            .spawn(move || serve(&folder, &received, &sender))?;
        Ok(Self { commands, replies, thread })
    }

    pub(super) fn send(&self, command: Command) {
        // If the thread has died, loads time out and writes are lost.
        let _ = self.commands.send(command);
    }

    /// Waits until the commands that have been sent are done.
    pub(super) fn finish(self) {
        drop((self.commands, self.replies));
        let _ = self.thread.join();
    }
}

fn serve(folder: &CacheFolder, commands: &Receiver<Command>, replies: &SyncSender<Reply>) {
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
                Reply::Read(key, read.inspect_err(|_| folder.remove(key)).ok())
            }
            Command::Write(key, bytes) => {
                let written = folder.write(key, &bytes).inspect_err(|error| warn("write", key, error));
                Reply::Written { key, is_stored: written.is_ok() }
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
