//! What workers sign: HMAC-SHA256 under the key that they share.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hilt_executor::{Adapter, KvFormat, Request};
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::config::Secret;

const TAG_BYTES: usize = 32;

/// A context worker's signed statement of where a prompt's KV is. Clients can read it, and cannot change it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ticket {
    /// `HOST:PORT`.
    pub(super) address: String,
    pub(crate) id: u64,
    /// From [`prompt_hash`].
    pub(crate) prompt: String,
    /// Unix time in milliseconds.
    pub(super) expires_at: i64,
    pub(super) format: KvFormat,
    /// Makes both workers sample the same first token. A router stops if the context worker's token is a stop token, so
    /// with two independent draws replies would stop too often.
    pub(crate) seed: u64,
}

/// A hash of everything that the KV depends on. It includes the cache salt, since imported blocks join the prefix
/// cache.
pub(crate) fn prompt_hash(request: &Request) -> String {
    // A plain prompt has the hash that earlier releases give it, so that workers can be upgraded one by one.
    let mut prefix = serde_json::json!(request.cache_salt);
    if request.adapter.is_some() || !request.images.is_empty() {
        let images = request.images.iter().map(|image| (&image.tokens, image.pixels.digest()));
        prefix = serde_json::json!([prefix, request.adapter.as_ref().map(Adapter::digest), Vec::from_iter(images)]);
    }
    let mut digest = Sha256::new_with_prefix(prefix.to_string());
    for token in request.prompt.iter() {
        digest.update(token.to_le_bytes());
    }
    BASE64_STANDARD.encode(digest.finalize())
}

/// The side of a transfer that is proving it has the key.
#[derive(Clone, Copy)]
pub(super) enum Party {
    Receiver,
    Sender,
}

impl Party {
    fn purpose(self) -> &'static str {
        match self {
            Self::Receiver => "claim",
            Self::Sender => "send",
        }
    }
}

pub(super) struct Signer(Hmac<Sha256>);

impl Signer {
    pub(super) fn new(key: &Secret) -> Self {
        Self(Hmac::new_from_slice(key.0.as_bytes()).expect("HMAC takes a key of any length"))
    }

    /// The tag and then the ticket's JSON, in base64.
    pub(super) fn seal(&self, ticket: &Ticket) -> String {
        let json = serde_json::to_vec(ticket).expect("a ticket is plain data");
        BASE64_STANDARD.encode([&self.mac("ticket", &json).finalize().into_bytes()[..], &json].concat())
    }

    /// `None` unless it was sealed under this key.
    pub(super) fn open(&self, sealed: &str) -> Option<Ticket> {
        let bytes = BASE64_STANDARD.decode(sealed).ok()?;
        let (tag, json) = bytes.split_at_checked(TAG_BYTES)?;
        self.mac("ticket", json).verify_slice(tag).ok()?;
        serde_json::from_slice(json).ok()
    }

    /// What a worker shows to claim or to send the KV with this id.
    pub(super) fn proof(&self, party: Party, id: &str) -> String {
        BASE64_STANDARD.encode(self.mac(party.purpose(), id.as_bytes()).finalize().into_bytes())
    }

    pub(super) fn is_proof(&self, party: Party, id: &str, proof: &[u8]) -> bool {
        BASE64_STANDARD
            .decode(proof)
            .is_ok_and(|tag| self.mac(party.purpose(), id.as_bytes()).verify_slice(&tag).is_ok())
    }

    /// The purpose is signed too, so that a tag cannot be reused for another purpose.
    fn mac(&self, purpose: &str, message: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update(purpose).chain_update([0]).chain_update(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_change_to_a_ticket_or_its_key_is_noticed() {
        let [model, precision, layout] = ["m", "p", "l"].map(String::from);
        let format = KvFormat { model, precision, layout, tokens_per_block: 32, block_bytes: 64 };
        let ticket = Ticket { address: "a:1".into(), id: 7, prompt: "p".into(), expires_at: 9, format, seed: u64::MAX };
        let [signer, other] = ["one", "two"].map(|key| Signer::new(&Secret(key.into())));
        let sealed = signer.seal(&ticket);
        assert_eq!((signer.open(&sealed), other.open(&sealed)), (Some(ticket), None));

        let bytes = BASE64_STANDARD.decode(&sealed).unwrap();
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert!(
                [&changed[..], &bytes[..at]].iter().all(|bytes| signer.open(&BASE64_STANDARD.encode(bytes)).is_none())
            );
        }
        let proof = signer.proof(Party::Receiver, "7");
        let holds = |signer: &Signer, party, id| signer.is_proof(party, id, proof.as_bytes());
        assert!(holds(&signer, Party::Receiver, "7") && !holds(&signer, Party::Sender, "7"));
        assert!(!holds(&signer, Party::Receiver, "8") && !holds(&other, Party::Receiver, "7"));
    }
}
