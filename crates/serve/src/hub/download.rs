//! Downloads one file, resuming after interruptions and verifying it before it is renamed into place.

use std::fs::{self, File};
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::{Response, StatusCode};

use super::cache::create_parent;
use super::client::{Client, Metadata, header};
use super::integrity::{has_hash, is_well_formed};
use super::retry::{Backoff, Failure};
use crate::startup::Startup;

/// Smaller files arrive too fast for a progress bar.
const MIN_BAR_BYTES: u64 = 1 << 20;

pub(super) struct Download<'a> {
    pub(super) client: &'a Client,
    pub(super) file: &'a str,
    pub(super) metadata: &'a Metadata,
    /// Whether the file must have its ETag as its hash.
    pub(super) etag_is_hash: bool,
    /// Where the bytes are kept until they are whole. An earlier process may have left some there.
    pub(super) incomplete: PathBuf,
}

impl Download<'_> {
    /// Downloads the file to `blob`, which is left untouched on failure. The caller holds the blob's lock.
    pub(super) async fn run(&self, blob: &Path) -> anyhow::Result<()> {
        create_parent(&self.incomplete).with_context(|| self.write_error())?;
        // The partial file that was resumed may have been corrupt, so a bad result is downloaded once more in full.
        for _ in 0..2 {
            self.receive().await?;
            if self.is_intact().await? {
                return fs::rename(&self.incomplete, blob).with_context(|| self.write_error());
            }
            tracing::warn!("{} arrived damaged", self.file);
            fs::remove_file(&self.incomplete).with_context(|| self.write_error())?;
        }
        if self.etag_is_hash {
            bail!("what arrived does not have the hash {}, and was discarded", self.metadata.etag);
        }
        bail!("what arrived is not such a file, and was discarded; a proxy may have sent a page of its own")
    }

    /// Downloads into the incomplete file, retrying as long as the attempts make progress.
    async fn receive(&self) -> anyhow::Result<()> {
        let out = File::options().append(true).create(true).open(&self.incomplete);
        let mut out = out.with_context(|| self.write_error())?;
        let bar = self.progress_bar();
        let mut backoff = Backoff::default();
        let mut furthest = out.metadata()?.len();
        while let Err(failure) = self.attempt(&mut out, &bar).await {
            let received = out.metadata()?.len();
            if received > furthest {
                furthest = received;
                backoff = Backoff::default();
            }
            backoff.wait(self.file, failure).await?;
        }
        bar.finish();
        Ok(())
    }

    async fn attempt(&self, out: &mut File, bar: &ProgressBar) -> Result<(), Failure> {
        let size = self.metadata.size;
        let mut received = out.metadata().with_context(|| self.write_error())?.len();
        if size == Some(received) {
            return Ok(());
        }
        let mut response = self.client.get(&self.metadata.commit, self.file, received).await?;
        if response.status() == StatusCode::OK {
            // The server sent the whole file, perhaps because it does not support ranges.
            self.check_length(&response)?;
            received = 0;
            out.set_len(0).with_context(|| self.write_error())?;
        } else if range_start(&response) != Some(received) {
            out.set_len(0).with_context(|| self.write_error())?;
            return Err(Failure::transient(anyhow!("the server could not resume at byte {received}")));
        }

        while let Some(bytes) = self.client.read(&mut response).await? {
            received += bytes.len() as u64;
            if let Some(size) = size.filter(|&size| received > size) {
                out.set_len(0).with_context(|| self.write_error())?;
                return Err(anyhow!("the server sent more than the file's {size} bytes").into());
            }
            out.write_all(&bytes).with_context(|| self.write_error())?;
            bar.set_position(received);
            Startup::report_download(self.file, received, size);
        }
        match size {
            Some(size) if received < size => {
                Err(Failure::transient(anyhow!("only {received} of {size} bytes arrived")))
            }
            _ => Ok(()),
        }
    }

    fn check_length(&self, response: &Response) -> anyhow::Result<()> {
        match (response.content_length(), self.metadata.size) {
            (Some(sent), Some(size)) if sent != size => {
                bail!("the answer has {sent} bytes, but the file has {size}; a proxy may have sent a page of its own")
            }
            _ => Ok(()),
        }
    }

    /// Checks the bytes, and waits until they are on disk. Either may take a minute, so it runs on its own thread.
    async fn is_intact(&self) -> anyhow::Result<bool> {
        let path = self.incomplete.clone();
        let name = self.file.to_owned();
        let hash = self.etag_is_hash.then(|| self.metadata.etag.clone());
        let check = move || {
            File::open(&path)?.sync_all()?;
            match hash {
                Some(hash) => has_hash(&path, &hash),
                None => Ok(is_well_formed(&path, &name)),
            }
        };
        tokio::task::spawn_blocking(check).await?.with_context(|| self.write_error())
    }

    /// A progress bar on a terminal, and one line in a log.
    fn progress_bar(&self) -> ProgressBar {
        let Some(size) = self.metadata.size.filter(|&size| size >= MIN_BAR_BYTES) else { return ProgressBar::hidden() };
        if !std::io::stderr().is_terminal() {
            tracing::info!("downloading {} ({} MB)", self.file, size / 1_000_000);
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        ProgressBar::new(size).with_style(style.expect("the template is valid")).with_message(self.file.to_owned())
    }

    fn write_error(&self) -> String {
        format!("could not write {}", self.incomplete.display())
    }
}

/// The offset in `Content-Range: bytes 100-199/200`.
fn range_start(response: &Response) -> Option<u64> {
    let (start, _) = header(response, "content-range")?.strip_prefix("bytes ")?.split_once('-')?;
    start.parse().ok()
}
