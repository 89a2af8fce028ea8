//! The context worker's half: keeping KV until it is claimed, and sending it.
//!
//! What is kept is a copy in host memory, so KV that nobody claims never takes room from the engine's requests.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use hilt_executor::KvBlocks;
use hilt_protocol::{ApiError, ErrorKind};

use super::ticket::Party;
use super::{PROOF_HEADER, Transceiver};
use crate::lifecycle::Busy;
use crate::telemetry::KvTransfer;

#[derive(Default)]
pub(super) struct Shelf(VecDeque<Kept>);

struct Kept {
    id: u64,
    blocks: KvBlocks,
    /// A drain waits for its generation worker.
    busy: Busy,
}

impl Shelf {
    fn blocks(&self) -> usize {
        self.0.iter().map(|kept| kept.blocks.0.len()).sum()
    }
}

impl Transceiver {
    /// The oldest make room, since they are the likeliest to have been abandoned.
    pub(super) fn keep(self: &Arc<Self>, id: u64, blocks: KvBlocks) {
        if blocks.0.len() > self.max_blocks {
            return self.telemetry.transfers.count_unclaimed("no_room");
        }
        let mut shelf = self.shelf();
        while shelf.blocks() + blocks.0.len() > self.max_blocks && shelf.0.pop_front().is_some() {
            self.telemetry.transfers.count_unclaimed("no_room");
        }
        shelf.0.push_back(Kept { id, blocks, busy: self.lifecycle.busy() });
        self.report(&shelf);

        let (transceiver, timeout) = (Arc::downgrade(self), self.settings.timeout);
        tokio::spawn(async move {
            tokio::time::sleep(timeout).await;
            if let Some(transceiver) = transceiver.upgrade().filter(|transceiver| transceiver.take(id).is_some()) {
                transceiver.telemetry.transfers.count_unclaimed("expired");
            }
        });
    }

    /// The blocks with this id, one after another, if the headers prove that the caller has the key.
    pub(crate) fn send(self: &Arc<Self>, id: &str, headers: &HeaderMap) -> Result<Response, ApiError> {
        if !headers.get(PROOF_HEADER).is_some_and(|proof| self.signer.is_proof(Party::Claimant, id, proof.as_bytes())) {
            return Err(ApiError::new(
                ErrorKind::Forbidden,
                "KV goes only to workers that have internal_request_auth_key",
            ));
        }
        let proof = [(PROOF_HEADER, self.signer.proof(Party::Sender, id))];
        let gone = || ApiError::new(ErrorKind::NotFound, "this KV has expired, has been claimed, or was not kept");
        let Kept { id, blocks, busy } = id.parse().ok().and_then(|id| self.take(id)).ok_or_else(gone)?;
        let (telemetry, started, bytes) = (Arc::clone(&self.telemetry), Instant::now(), blocks.bytes());
        let end = stream::once(async move {
            telemetry.transfers.count_sent(id, &KvTransfer { span: started..Instant::now(), bytes });
            drop(busy);
            Bytes::new()
        });
        let blocks = stream::iter(Arc::unwrap_or_clone(blocks.0)).map(Bytes::from);
        Ok((proof, Body::from_stream(blocks.chain(end).map(Ok::<_, Infallible>))).into_response())
    }

    /// Gives up all that is kept.
    pub(crate) fn clear(&self) {
        self.shelf().0.clear();
    }

    fn take(&self, id: u64) -> Option<Kept> {
        let mut shelf = self.shelf();
        let kept = shelf.0.iter().position(|kept| kept.id == id).and_then(|index| shelf.0.remove(index));
        self.report(&shelf);
        kept
    }

    fn report(&self, shelf: &Shelf) {
        self.telemetry.transfers.set_kept_bytes(shelf.blocks() * self.format.block_bytes);
    }

    fn shelf(&self) -> MutexGuard<'_, Shelf> {
        self.shelf.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
