//! One job's half of a hand-off. The pipeline runs it, so every route has it without its help.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use hilt_executor::Request;
use hilt_protocol::ApiError;
use hilt_protocol::openai::handoff::{Handoff, HandoffField, Offer};
use tokio::sync::OwnedSemaphorePermit;

use super::Transceiver;
use super::receive::Received;
use super::ticket::{Ticket, prompt_hash};
use crate::pipeline::{Delta, Job};
use crate::store::now;
use crate::telemetry::{Caller, KvTransfer, Link};

pub(crate) struct Leg {
    transceiver: Arc<Transceiver>,
    handoff: Handoff,
    /// A context worker fills it in as it goes.
    ticket: Ticket,
    role: Role,
}

enum Role {
    Context { caller: Caller, prompt: Vec<u32>, first_tokens: Vec<u32> },
    Generation { transfer: Option<KvTransfer>, room: Option<OwnedSemaphorePermit> },
}

impl Leg {
    /// `None` for a whole job. vLLM's routers ask for halves of any request and of any worker, and do without a ticket.
    pub(crate) fn of(transceiver: Option<&Arc<Transceiver>>, job: &mut Job) -> Result<Option<Self>, ApiError> {
        let Some(handoff) = job.handoff.take() else { return Ok(None) };
        let refuse = |cause: &str| ApiError::invalid(handoff.field.name(), cause);
        let transceiver = match (transceiver, job.prompts.len()) {
            (Some(transceiver), 1) => Arc::clone(transceiver),
            _ if handoff.field == HandoffField::KvTransfer => return Ok(None),
            (None, _) => return Err(refuse("this server has no cache_transceiver_config")),
            _ => return Err(refuse("a request can have only one prompt")),
        };
        if let Some(sealed) = &handoff.ticket {
            let ticket = transceiver.accept(sealed).map_err(|cause| refuse(&cause))?;
            job.seed.get_or_insert(ticket.seed);
            return Ok(Some(Self {
                transceiver,
                handoff,
                ticket,
                role: Role::Generation { transfer: None, room: None },
            }));
        }

        let address =
            transceiver.settings.advertise_address.clone().or(job.caller.local_address().map(|own| own.to_string()));
        let ticket = Ticket {
            address: address
                .ok_or_else(|| refuse("the context half is only for a request that waits for its reply"))?,
            // Below 2⁵³, so that it survives any router's JSON.
            id: getrandom::u64().map_err(|cause| ApiError::internal(cause.to_string()))? >> 11,
            prompt: String::new(),
            expires_at: 0,
            format: transceiver.format.clone(),
            seed: *job.seed.get_or_insert_with(|| fastrand::u64(..)),
        };
        job.max_tokens = Some(job.max_tokens.map_or(1, |most| most.min(1)));
        let role = Role::Context { caller: job.caller.clone(), prompt: Vec::new(), first_tokens: Vec::new() };
        Ok(Some(Self { transceiver, handoff, ticket, role }))
    }

    /// Asks for the request's KV, or fetches it.
    pub(crate) async fn prepare(&mut self, request: &mut Request) {
        match &mut self.role {
            Role::Context { prompt, .. } => {
                (*prompt, self.ticket.prompt, request.export_kv) =
                    (request.prompt.to_vec(), prompt_hash(request), true);
            }
            Role::Generation { transfer, room } => {
                if let Some(Received { blocks, transfer: done, room: taken }) =
                    self.transceiver.receive(&self.ticket, request).await
                {
                    (request.imported_kv, *transfer, *room) = (blocks, Some(done), Some(taken));
                }
            }
        }
    }

    pub(crate) fn link(&self) -> Link {
        let transfer = if let Role::Generation { transfer, .. } = &self.role { transfer.clone() } else { None };
        Link { context_id: self.ticket.id, router_id: self.handoff.request_id, transfer }
    }

    pub(crate) fn observe(&mut self, delta: &mut Delta) {
        match &mut self.role {
            Role::Generation { room, .. } if delta.usage.completion_tokens > 0 => *room = None,
            Role::Context { caller, prompt, first_tokens } if delta.choice == 0 => {
                // Any others are the prompt's, echoed.
                first_tokens
                    .extend(delta.tokens.iter().rev().take(delta.usage.completion_tokens).map(|token| token.id));
                if delta.finish.is_none() {
                    return;
                }
                let (transceiver, ticket) = (&self.transceiver, &mut self.ticket);
                ticket.expires_at = now() + transceiver.settings.timeout.as_millis() as i64;
                delta.kv.take().into_iter().for_each(|blocks| transceiver.keep(ticket.id, blocks));
                let [prompt, first_tokens] = [prompt, first_tokens].map(std::mem::take);
                let (handoff, sealed) = (self.handoff.clone(), transceiver.signer.seal(ticket));
                caller.leave_offer(Offer { handoff, id: ticket.id, ticket: sealed, prompt, first_tokens });
            }
            _ => {}
        }
    }
}

/// The middleware that adds a context worker's offer to its reply, which is JSON with a token for each choice.
pub(crate) async fn add_offer(response: Response) -> Response {
    let caller = Caller::current();
    let Some(offer) = caller.offer().filter(|_| response.status().is_success()) else { return response };
    let (parts, body) = response.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    let Ok(mut reply) = serde_json::from_slice(&body) else { return (parts, body).into_response() };
    offer.add_to(&mut reply);
    Json(reply).into_response()
}
