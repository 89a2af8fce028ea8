//! The context worker's half: keeping KV until a generation worker fetches it, and sending it.
//!
//! What is kept is a copy in host memory, so KV that nobody claims never takes room from the engine's requests.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use hilt_executor::KvBlocks;
use hilt_protocol::{ApiError, ErrorKind};

use super::ticket::{Party, Ticket};
use super::{PROOF_HEADER, Transceiver};
use crate::lifecycle::WorkGuard;
use crate::telemetry::KvTransfer;

#[derive(Default)]
pub(super) struct PendingTransfers(VecDeque<PendingTransfer>);

struct PendingTransfer {
    id: u64,
    blocks: KvBlocks,
    /// Makes a shutdown wait for the generation worker.
    work: WorkGuard,
}

impl PendingTransfers {
    fn blocks(&self) -> usize {
        self.0.iter().map(|transfer| transfer.blocks.0.len()).sum()
    }
}

impl Transceiver {
    /// A new ticket for a prompt that is about to be computed. `local_address` is where its request reached this
    /// worker.
    ///
    /// It gives `None` if there is no address at which a generation worker could fetch the KV.
    pub(crate) fn new_ticket(&self, local_address: Option<SocketAddr>, seed: u64) -> Result<Option<Ticket>, ApiError> {
        let advertised = self.settings.advertise_address.clone();
        let Some(address) = advertised.or(local_address.map(|address| address.to_string())) else { return Ok(None) };
        // Keep the id below 2⁵³, so that a router that parses JSON numbers as doubles preserves it.
        let id = getrandom::u64().map_err(|cause| ApiError::internal(cause.to_string()))? >> 11;
        Ok(Some(Ticket { address, id, prompt: String::new(), expires_at: 0, format: self.format.clone(), seed }))
    }

    /// Keeps the prompt's blocks until the ticket expires, and gives the signed ticket.
    pub(crate) fn offer(self: &Arc<Self>, ticket: &mut Ticket, blocks: Option<KvBlocks>) -> String {
        ticket.expires_at = chrono::Utc::now().timestamp_millis() + self.settings.timeout.as_millis() as i64;
        if let Some(blocks) = blocks {
            self.keep(ticket.id, blocks);
        }
        self.signer.seal(ticket)
    }

    /// If the buffer is full, the oldest transfers are dropped, since they are the likeliest to have been abandoned.
    fn keep(self: &Arc<Self>, id: u64, blocks: KvBlocks) {
        if blocks.0.len() > self.max_blocks {
            return self.telemetry.transfers.count_unclaimed("no_room");
        }
        let mut pending = self.pending();
        while pending.blocks() + blocks.0.len() > self.max_blocks && pending.0.pop_front().is_some() {
            self.telemetry.transfers.count_unclaimed("no_room");
        }
        pending.0.push_back(PendingTransfer { id, blocks, work: self.lifecycle.start_work() });
        self.update_gauge(&pending);

        let transceiver = Arc::downgrade(self);
        let timeout = self.settings.timeout;
        tokio::spawn(async move {
            tokio::time::sleep(timeout).await;
            if let Some(transceiver) = transceiver.upgrade()
                && transceiver.take(id).is_some()
            {
                transceiver.telemetry.transfers.count_unclaimed("expired");
            }
        });
    }

    /// The blocks with this id, one after another, if the headers prove that the caller has the key.
    pub(crate) fn send(self: &Arc<Self>, id: &str, headers: &HeaderMap) -> Result<Response, ApiError> {
        if !headers.get(PROOF_HEADER).is_some_and(|proof| self.signer.is_proof(Party::Receiver, id, proof.as_bytes())) {
            return Err(ApiError::new(
                ErrorKind::Forbidden,
                "KV goes only to workers that have internal_request_auth_key",
            ));
        }
        let proof = [(PROOF_HEADER, self.signer.proof(Party::Sender, id))];
        let gone = || ApiError::new(ErrorKind::NotFound, "this KV has expired, has been claimed, or was not kept");
        let PendingTransfer { id, blocks, work } = id.parse().ok().and_then(|id| self.take(id)).ok_or_else(gone)?;
        let telemetry = Arc::clone(&self.telemetry);
        let started = Instant::now();
        let bytes = blocks.bytes();
        // This runs once the last block has been sent.
        let end = stream::once(async move {
            telemetry.transfers.count_sent(id, &KvTransfer { span: started..Instant::now(), bytes });
            drop(work);
            Bytes::new()
        });
        let blocks = stream::iter(Arc::unwrap_or_clone(blocks.0)).map(Bytes::from);
        Ok((proof, Body::from_stream(blocks.chain(end).map(Ok::<_, Infallible>))).into_response())
    }

    /// Drops all pending transfers.
    pub(crate) fn clear(&self) {
        self.pending().0.clear();
    }

    fn take(&self, id: u64) -> Option<PendingTransfer> {
        let mut pending = self.pending();
        let taken = pending.0.iter().position(|transfer| transfer.id == id).and_then(|index| pending.0.remove(index));
        self.update_gauge(&pending);
        taken
    }

    fn update_gauge(&self, pending: &PendingTransfers) {
        self.telemetry.transfers.set_kept_bytes(pending.blocks() * self.format.block_bytes);
    }

    fn pending(&self) -> MutexGuard<'_, PendingTransfers> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
