//! The generation worker's half: judging a ticket, and fetching its KV.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hilt_executor::{KvBlocks, KvFormat, Request};
use reqwest::redirect::Policy;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::blocks::Blocks;
use super::ticket::{Party, Ticket, prompt_hash};
use super::{PATH, PROOF_HEADER, Transceiver};
use crate::store::now;
use crate::telemetry::KvTransfer;

/// A worker that takes longer than these to answer, or between bytes, has gone.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);
/// A request that waits for room in the buffer is in no queue that priorities order or routers see.
const ROOM_TIMEOUT: Duration = Duration::from_secs(5);

/// It connects to a ticket's address and to no other: not to a proxy, nor where it is redirected.
pub(super) fn client() -> reqwest::Result<reqwest::Client> {
    let client = reqwest::Client::builder().no_proxy().redirect(Policy::none());
    client.connect_timeout(CONNECT_TIMEOUT).read_timeout(SILENCE_TIMEOUT).build()
}

pub(super) struct Received {
    pub(super) blocks: KvBlocks,
    pub(super) transfer: KvTransfer,
    /// To be held until the engine has copied the blocks.
    pub(super) room: OwnedSemaphorePermit,
}

impl Transceiver {
    /// The ticket, if it is signed and its KV would serve this worker. Otherwise, why not.
    pub(super) fn accept(&self, sealed: &str) -> Result<Ticket, String> {
        let ticket = self.signer.open(sealed);
        let ticket = ticket.ok_or("encoded_opaque_state is not signed with this worker's internal_request_auth_key")?;
        let describe = |KvFormat { model, precision, layout, tokens_per_block, block_bytes }: &KvFormat| {
            let layout = format!("{layout}, {tokens_per_block} tokens in {block_bytes} bytes");
            [("model", model.clone()), ("precision", precision.clone()), ("block layout", layout)]
        };
        match describe(&ticket.format).into_iter().zip(describe(&self.format)).find(|(theirs, own)| theirs != own) {
            Some(((what, theirs), (_, own))) => {
                Err(format!("the context worker's {what} is `{theirs}`, and this one's is `{own}`"))
            }
            None => Ok(ticket),
        }
    }

    /// `None` if the request must compute its prompt, which is counted unless there was nothing to fetch.
    pub(super) async fn receive(&self, ticket: &Ticket, request: &Request) -> Option<Received> {
        let count = self.format.blocks_of(request.prompt.len());
        if count == 0 {
            return None;
        }
        let (reason, cause) = match self.try_receive(ticket, request, count).await {
            Ok(received) => return Some(received),
            Err(why) => why,
        };
        tracing::warn!("a prompt is computed again, without the KV from {}: {cause}", ticket.address);
        self.telemetry.transfers.count_recomputed(reason);
        None
    }

    /// A failure is the reason that it is counted under, and its cause.
    async fn try_receive(
        &self,
        ticket: &Ticket,
        request: &Request,
        count: usize,
    ) -> Result<Received, (&'static str, String)> {
        let time_left = Duration::from_millis(ticket.expires_at.saturating_sub(now()).max(0) as u64);
        let obstacles = [
            // A template may print the date, so even a sound router can cause this.
            (ticket.prompt != prompt_hash(request), "other_prompt", "it was for another prompt or salt"),
            (request.prompt_logprobs.is_some(), "scored", "it has no logprobs for the prompt"),
            (time_left.is_zero(), "expired", "its ticket has expired; do the workers' clocks agree?"),
            (count > self.max_blocks, "no_room", "it is above max_tokens_in_buffer"),
        ];
        if let Some((_, reason, cause)) = obstacles.into_iter().find(|obstacle| obstacle.0) {
            return Err((reason, cause.into()));
        }
        let room = timeout(ROOM_TIMEOUT, Arc::clone(&self.room_to_receive).acquire_many_owned(count as u32)).await;
        let room = room.ok().and_then(Result::ok).ok_or(("no_room", "the buffer is full".into()))?;
        let fetched = timeout(time_left, self.fetch(ticket, count))
            .await
            .map_err(|_| ("expired", "it did not come in time".into()))?;
        let (blocks, transfer) = fetched.map_err(|cause| ("unavailable", format!("{cause:#}")))?;
        Ok(Received { blocks, transfer, room })
    }

    async fn fetch(&self, ticket: &Ticket, count: usize) -> anyhow::Result<(KvBlocks, KvTransfer)> {
        let (id, started) = (ticket.id.to_string(), Instant::now());
        let request = self.client.post(format!("http://{}{PATH}{id}", ticket.address));
        let mut response = request.header(PROOF_HEADER, self.signer.proof(Party::Claimant, &id)).send().await?;
        ensure!(response.status() == 200, "it answered {}", response.status());
        // Whatever has a dead worker's address next must not get its bytes into the prefix cache.
        let proof = response.headers().get(PROOF_HEADER);
        ensure!(
            proof.is_some_and(|proof| self.signer.is_proof(Party::Sender, &id, proof.as_bytes())),
            "it does not have the key"
        );

        let mut blocks = Blocks::new(count, self.format.block_bytes);
        while let Some(bytes) = response.chunk().await? {
            blocks.extend(&bytes).context("it sent too much")?;
        }
        let blocks = blocks.finish().context("it sent too little")?;
        let transfer = KvTransfer { span: started..Instant::now(), bytes: blocks.bytes() };
        self.telemetry.transfers.count_received(ticket.id, &transfer);
        Ok((blocks, transfer))
    }
}
