//! The generation worker's half: checking a ticket, and fetching its KV.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hilt_executor::{KvBlocks, KvFormat, Request};
use reqwest::redirect::Policy;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::blocks::BlockReader;
use super::ticket::{Party, Ticket, prompt_hash};
use super::{PATH, PROOF_HEADER, Transceiver};
use crate::telemetry::KvTransfer;

/// A worker that exceeds these timeouts, for connecting or between bytes, is assumed dead.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// The wait for buffer space is short, because it ignores priorities and does not show in the metrics that routers
/// read.
const BUFFER_TIMEOUT: Duration = Duration::from_secs(5);

/// An HTTP client that connects only to a ticket's address: it uses no proxy and follows no redirects.
pub(super) fn client() -> reqwest::Result<reqwest::Client> {
    let client = reqwest::Client::builder().no_proxy().redirect(Policy::none());
    client.connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT).build()
}

pub(crate) struct Received {
    pub(crate) blocks: KvBlocks,
    pub(crate) transfer: KvTransfer,
    /// The blocks' space in the receive buffer. It must be held until the engine has copied them.
    pub(crate) buffer_space: OwnedSemaphorePermit,
}

impl Transceiver {
    /// Returns the ticket if its signature is valid and its KV is usable by this worker, and otherwise the reason.
    pub(crate) fn accept(&self, sealed: &str) -> Result<Ticket, String> {
        let ticket = self.signer.open(sealed);
        let ticket = ticket.ok_or("encoded_opaque_state is not signed with this worker's internal_request_auth_key")?;
        let describe = |KvFormat { model, precision, layout, tokens_per_block, block_bytes }: &KvFormat| {
            let layout = format!("{layout}, {tokens_per_block} tokens in {block_bytes} bytes");
            [("model", model.clone()), ("precision", precision.clone()), ("block layout", layout)]
        };
        for ((what, theirs), (_, own)) in describe(&ticket.format).into_iter().zip(describe(&self.format)) {
            if theirs != own {
                return Err(format!("the context worker's {what} is `{theirs}`, and this one's is `{own}`"));
            }
        }
        Ok(ticket)
    }

    /// Fetches a ticket's KV. Returns `None` if the prompt must be recomputed, which is counted in the metrics unless
    /// there was nothing to fetch.
    pub(crate) async fn receive(&self, ticket: &Ticket, request: &Request) -> Option<Received> {
        let count = self.format.blocks_of(request.prompt.len());
        if count == 0 {
            return None;
        }
        let (reason, cause) = match self.try_receive(ticket, request, count + self.state_blocks).await {
            Ok(received) => return Some(received),
            Err(why) => why,
        };
        tracing::warn!("a prompt is computed again, without the KV from {}: {cause}", ticket.address);
        self.telemetry.transfers.count_recomputed(reason);
        None
    }

    /// An error holds the metric's `reason` label, and a message for the log.
    async fn try_receive(
        &self,
        ticket: &Ticket,
        request: &Request,
        count: usize,
    ) -> Result<Received, (&'static str, String)> {
        let now = chrono::Utc::now().timestamp_millis();
        let time_left = Duration::from_millis(ticket.expires_at.saturating_sub(now).max(0) as u64);
        // A template may print the date, so this can happen even with a correct router.
        if ticket.prompt != prompt_hash(request) {
            return Err(("other_prompt", "it was for another prompt, salt, adapter or image".into()));
        }
        if request.prompt_logprobs.is_some() {
            return Err(("scored", "it has no logprobs for the prompt".into()));
        }
        if time_left.is_zero() {
            return Err(("expired", "its ticket has expired; do the workers' clocks agree?".into()));
        }
        if count > self.max_blocks {
            return Err(("no_room", "it is above max_tokens_in_buffer".into()));
        }
        let acquired = timeout(BUFFER_TIMEOUT, Arc::clone(&self.receive_buffer).acquire_many_owned(count as u32)).await;
        let Ok(Ok(buffer_space)) = acquired else { return Err(("no_room", "the buffer is full".into())) };
        let fetched = timeout(time_left, self.fetch(ticket, count))
            .await
            .map_err(|_| ("expired", "it did not come in time".into()))?;
        let (blocks, transfer) = fetched.map_err(|cause| ("unavailable", format!("{cause:#}")))?;
        Ok(Received { blocks, transfer, buffer_space })
    }

    async fn fetch(&self, ticket: &Ticket, count: usize) -> anyhow::Result<(KvBlocks, KvTransfer)> {
        let id = ticket.id.to_string();
        let started = Instant::now();
        let request = self.client.post(format!("http://{}{PATH}{id}", ticket.address));
        let mut response = request.header(PROOF_HEADER, self.signer.proof(Party::Receiver, &id)).send().await?;
        ensure!(response.status() == 200, "it answered {}", response.status());
        // Another process may have taken over a dead worker's address, and its bytes must not enter the prefix cache.
        let proof = response.headers().get(PROOF_HEADER);
        ensure!(
            proof.is_some_and(|proof| self.signer.is_proof(Party::Sender, &id, proof.as_bytes())),
            "it does not have the key"
        );

        let mut blocks = BlockReader::new(count, self.format.block_bytes);
        while let Some(bytes) = response.chunk().await? {
            blocks.extend(&bytes).context("it sent too much")?;
        }
        let blocks = blocks.finish().context("it sent too little")?;
        let transfer = KvTransfer { span: started..Instant::now(), bytes: blocks.bytes() };
        self.telemetry.transfers.count_received(ticket.id, &transfer);
        Ok((blocks, transfer))
    }
}
