//! A job's part in disaggregated serving. The pipeline handles it, so every route supports it.

use std::sync::Arc;

use hilt_executor::Request;
use hilt_protocol::ApiError;
use hilt_protocol::openai::handoff::{Handoff, HandoffField, Offer};
use tokio::sync::OwnedSemaphorePermit;

use super::delta::Delta;
use super::job::Job;
use crate::telemetry::{Caller, HandoffInfo, KvTransfer};
use crate::transfer::{Ticket, Transceiver, prompt_hash};

/// The half of a request that this worker runs: prefill as the context worker, or decode as the generation worker.
pub(super) struct TransferRole {
    transceiver: Arc<Transceiver>,
    handoff: Handoff,
    /// A generation worker receives the ticket with the request. A context worker fills it in as the job runs.
    ticket: Ticket,
    side: Side,
}

enum Side {
    Context { caller: Caller, prompt: Vec<u32>, first_tokens: Vec<u32> },
    Generation { transfer: Option<KvTransfer>, buffer_space: Option<OwnedSemaphorePermit> },
}

impl TransferRole {
    /// Takes the job's hand-off, and adjusts the job's seed and length for it. Returns `None` if this worker runs the
    /// whole job.
    pub(super) fn of(transceiver: Option<&Arc<Transceiver>>, job: &mut Job) -> Result<Option<Self>, ApiError> {
        let Some(handoff) = job.handoff.take() else { return Ok(None) };
        let refuse = |cause: &str| ApiError::invalid(handoff.field.name(), cause);
        let transceiver = match (transceiver, job.prompts.len()) {
            (Some(transceiver), 1) => Arc::clone(transceiver),
            // vLLM's routers split any request on any worker, and carry on if no ticket comes back.
            _ if handoff.field == HandoffField::KvTransfer => return Ok(None),
            (None, _) => return Err(refuse("this server has no cache_transceiver_config")),
            _ => return Err(refuse("a request can have only one prompt")),
        };
        if let Some(sealed) = &handoff.ticket {
            let ticket = transceiver.accept(sealed).map_err(|cause| refuse(&cause))?;
            job.seed.get_or_insert(ticket.seed);
            let side = Side::Generation { transfer: None, buffer_space: None };
            return Ok(Some(Self { transceiver, handoff, ticket, side }));
        }

        let seed = *job.seed.get_or_insert_with(|| fastrand::u64(..));
        let Some(ticket) = transceiver.new_ticket(job.caller.local_address(), seed)? else {
            return Err(refuse("the context half is only for a request that waits for its reply"));
        };
        job.max_tokens = Some(job.max_tokens.unwrap_or(1).min(1));
        let side = Side::Context { caller: job.caller.clone(), prompt: Vec::new(), first_tokens: Vec::new() };
        Ok(Some(Self { transceiver, handoff, ticket, side }))
    }

    /// A context worker asks the engine to export the prompt's KV. A generation worker fetches it.
    pub(super) async fn prepare(&mut self, request: &mut Request) {
        match &mut self.side {
            Side::Context { prompt, .. } => {
                *prompt = request.prompt.to_vec();
                self.ticket.prompt = prompt_hash(request);
                request.export_kv = true;
            }
            Side::Generation { transfer, buffer_space } => {
                if let Some(received) = self.transceiver.receive(&self.ticket, request).await {
                    request.imported_kv = received.blocks;
                    *transfer = Some(received.transfer);
                    *buffer_space = Some(received.buffer_space);
                }
            }
        }
    }

    pub(super) fn handoff_info(&self) -> HandoffInfo {
        let transfer = match &self.side {
            Side::Context { .. } => None,
            Side::Generation { transfer, .. } => transfer.clone(),
        };
        HandoffInfo { context_id: self.ticket.id, router_id: self.handoff.request_id, transfer }
    }

    pub(super) fn observe(&mut self, delta: &mut Delta) {
        match &mut self.side {
            // Free the buffer space: by the first token, the engine has copied the imported blocks.
            Side::Generation { buffer_space, .. } if delta.usage.completion_tokens > 0 => *buffer_space = None,
            Side::Context { caller, prompt, first_tokens } if delta.choice == 0 => {
                // The generated token comes last. Any before it are the echoed prompt.
                let generated = delta.tokens.iter().rev().take(delta.usage.completion_tokens);
                first_tokens.extend(generated.map(|token| token.id));
                if delta.finish.is_none() {
                    return;
                }
                let ticket = self.transceiver.offer(&mut self.ticket, delta.kv.take());
                caller.set_offer(Offer {
                    handoff: self.handoff.clone(),
                    id: self.ticket.id,
                    ticket,
                    prompt: std::mem::take(prompt),
                    first_tokens: std::mem::take(first_tokens),
                });
            }
            _ => {}
        }
    }
}
