//! Disaggregated serving: one worker prefills a prompt, and another fetches its KV and continues.
//!
//! Routers only copy a field from one reply to the next request, and any client can write that field. So everything that
//! a generation worker acts on is in a ticket that the context worker has signed. The KV is only a shortcut: without it
//! the prompt is computed again.

mod blocks;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod receive;
mod send;
mod ticket;

use std::sync::{Arc, Mutex};

use anyhow::Context;
use hilt_executor::kernels::memory_left;
use hilt_executor::{Executor, KvFormat};
use tokio::sync::Semaphore;

use self::send::PendingTransfers;
use self::ticket::Signer;
pub(crate) use self::ticket::{Ticket, prompt_hash};
use crate::config::TransceiverSettings;
use crate::lifecycle::Lifecycle;
use crate::telemetry::Telemetry;

/// KV is fetched from here, with a ticket's id after it.
pub(crate) const PATH: &str = "/_internal/kv/";
/// The header that proves the requester has the shared key, and has not merely seen a ticket. In the response, it
/// proves the same of the sender.
const PROOF_HEADER: &str = "x-trtllm-disagg-auth";

/// Sends KV to other workers, and receives it from them.
pub(crate) struct Transceiver {
    settings: TransceiverSettings,
    signer: Signer,
    format: KvFormat,
    /// The blocks of recurrent state that follow a prompt's own.
    state_blocks: usize,
    /// The capacity of each buffer: that of blocks waiting to be sent, and that of blocks received and not yet used.
    max_blocks: usize,
    pending: Mutex<PendingTransfers>,
    receive_buffer: Arc<Semaphore>,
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
        let state_blocks = executor.state_blocks();
        let status = executor.status();
        let max_blocks = settings
            .max_tokens_in_buffer
            .map(|tokens| tokens.div_ceil(format.tokens_per_block).saturating_add(state_blocks));
        let in_cache = status.kv_blocks_total + status.state_slots_total * state_blocks;
        // The CPU's KV pool may still grow into half of the free memory. The two buffers get a sixth of it each.
        let affordable = memory_left().map_or(usize::MAX, |bytes| bytes / 6 / format.block_bytes);
        let max_blocks = max_blocks.unwrap_or(affordable.min(in_cache)).min(u32::MAX as usize);
        tracing::info!("KV is handed off through buffers of {} tokens", max_blocks * format.tokens_per_block);
        Ok(Self {
            signer: Signer::new(&settings.key),
            pending: Mutex::default(),
            receive_buffer: Arc::new(Semaphore::new(max_blocks)),
            client: receive::client().context("could not set up the client that fetches KV")?,
            settings,
            format,
            state_blocks,
            max_blocks,
            telemetry,
            lifecycle,
        })
    }
}
