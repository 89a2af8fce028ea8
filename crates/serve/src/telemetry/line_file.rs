//! A line-oriented file written by a dedicated thread, so that a slow disk drops lines rather than delaying requests.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

const MAX_PENDING: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct LineFile(SyncSender<Command>);

enum Command {
    Write(Box<dyn FnOnce() -> String + Send>),
    /// The sender is dropped once all earlier lines have been written.
    Flush(mpsc::Sender<()>),
}

/// `HOST-PID-TIME`, which keeps apart the files of processes that share a folder.
pub(super) fn instance_name() -> String {
    let system = rustix::system::uname();
    let now = chrono::Utc::now().format("%Y%m%dT%H%M%SZ");
    format!("{}-{}-{now}", system.nodename().to_string_lossy(), std::process::id())
}

impl LineFile {
    pub(super) fn create(folder: &Path, name: &str) -> io::Result<Self> {
        std::fs::create_dir_all(folder)?;
        let path = folder.join(name);
        let file = File::options().create(true).append(true).open(&path)?;
        let (sender, commands) = mpsc::sync_channel(MAX_PENDING);
        std::thread::Builder::new().name("hilt-records".into()).spawn(move || write_all(file, &path, commands))?;
        Ok(Self(sender))
    }

    /// `line` is called on the file's thread.
    pub(super) fn write(&self, line: impl FnOnce() -> String + Send + 'static) {
        let _ = self.0.try_send(Command::Write(Box::new(line)));
    }

    pub(super) fn flush(&self) {
        let (done, wait) = mpsc::channel();
        let _ = self.0.try_send(Command::Flush(done));
        let _ = wait.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// Writes a whole line or nothing, so that the file can still be parsed after the disk has been full.
fn append(file: &mut File, line: &str) -> io::Result<()> {
    let len = file.metadata()?.len();
    file.write_all(line.as_bytes()).inspect_err(|_| _ = file.set_len(len))
}

fn write_all(mut file: File, path: &Path, commands: Receiver<Command>) {
    let mut is_failing = false;
    for command in commands {
        match command {
            Command::Flush(done) => drop(done),
            Command::Write(line) => {
                let written = append(&mut file, &format!("{}\n", line()));
                if let Err(error) = &written
                    && !is_failing
                {
                    tracing::warn!("records are being lost: {}: {error}", path.display());
                }
                is_failing = written.is_err();
            }
        }
    }
}
