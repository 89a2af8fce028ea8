//! Disaggregated serving: one worker prefills a prompt, and another fetches its KV and continues.
//!
//! Routers only copy a field from one reply to the next request, and any client can write that field. So everything that
//! a generation worker acts on is in a ticket that the context worker has signed. The KV is only a shortcut: without it
//! the prompt is computed again.

mod blocks;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod leg;
mod receive;
mod shelf;
mod ticket;

use std::sync::{Arc, Mutex};

use anyhow::Context;
use hilt_executor::kernels::memory_left;
use hilt_executor::{Executor, KvFormat};
use tokio::sync::Semaphore;

pub(crate) use self::leg::{Leg, add_offer};
use self::shelf::Shelf;
use self::ticket::Signer;
use crate::config::TransceiverSettings;
use crate::lifecycle::Lifecycle;
use crate::telemetry::Telemetry;

/// KV is fetched from here, with a ticket's id after it.
pub(crate) const PATH: &str = "/_internal/kv/";
/// Shows that the caller has the key, and has not only seen a ticket. In the reply it shows the same of the sender.
const PROOF_HEADER: &str = "x-trtllm-disagg-auth";

/// A worker's part in both halves.
pub(crate) struct Transceiver {
    settings: TransceiverSettings,
    signer: Signer,
    format: KvFormat,
    /// The most blocks on the shelf, and the most that have been fetched and not used.
    max_blocks: usize,
    shelf: Mutex<Shelf>,
    room_to_receive: Arc<Semaphore>,
    client: reqwest::Client,
    telemetry: Arc<Telemetry>,
    lifecycle: Lifecycle,
}

impl Transceiver {
    pub(crate) fn new(
        settings: TransceiverSettings,
        executor: &dyn Executor,
        telemetry: Arc<Telemetry>,
        lifecycle: Lifecycle,
    ) -> anyhow::Result<Self> {
        let format =
            executor.kv_format().context("cache_transceiver_config is set, but this backend cannot move KV")?;
        let max_blocks = settings.max_tokens_in_buffer.map(|tokens| tokens.div_ceil(format.tokens_per_block));
        // A CPU's pool may yet take half of what is left, and a worker may fill both of its buffers.
        let affordable = memory_left().map_or(usize::MAX, |bytes| bytes / 6 / format.block_bytes);
        let max_blocks = max_blocks.unwrap_or(affordable.min(executor.status().kv_blocks_total)).min(u32::MAX as usize);
        tracing::info!("KV is handed off through buffers of {} tokens", max_blocks * format.tokens_per_block);
        Ok(Self {
            signer: Signer::new(&settings.key),
            shelf: Mutex::default(),
            room_to_receive: Arc::new(Semaphore::new(max_blocks)),
            client: receive::client().context("could not set up the client that fetches KV")?,
            settings,
            format,
            max_blocks,
            telemetry,
            lifecycle,
        })
    }
}
