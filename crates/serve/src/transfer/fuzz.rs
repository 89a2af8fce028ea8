//! A fuzz target for everything that a worker receives in a KV hand-off: the request's fields, the ticket and the
//! blocks.

use hilt_executor::KvFormat;
use hilt_protocol::json::{Body, FromBody};
use hilt_protocol::openai::GenerationOptions;

use super::blocks::BlockReader;
use super::ticket::{Party, Signer, Ticket};
use crate::config::Secret;

/// Checks that a tampered ticket is rejected, and that blocks are accepted only if their total size is exactly right.
pub fn kv_handoff(input: &[u8]) {
    let Some((&[count, size, piece, at], bytes)) = input.split_first_chunk() else { return };
    let signer = Signer::new(&Secret("key".into()));
    let text = String::from_utf8_lossy(bytes);

    let [model, precision, layout, address, prompt] = [(); 5].map(|()| text.to_string());
    let format = KvFormat { model, precision, layout, tokens_per_block: count.into(), block_bytes: size.into() };
    let ticket = Ticket { address, id: piece.into(), prompt, expires_at: at.into(), format, seed: u64::MAX };
    let sealed = signer.seal(&ticket);
    assert_eq!(signer.open(&sealed), Some(ticket));
    let (start, end) = sealed.split_at(usize::from(at) % sealed.len());
    let edited = format!("{start}{text}{}", end.get(count.into()..).unwrap_or_default());
    assert_eq!(signer.open(&edited).is_some(), edited == sealed);
    assert!(!signer.is_proof(Party::Receiver, "1", bytes));

    for field in ["disaggregated_params", "kv_transfer_params"] {
        let body = format!(r#"{{"{field}": {{{text}}}}}"#);
        let options = Body::new(body.as_bytes()).and_then(|body| GenerationOptions::from_body(&body));
        let ticket = options.ok().and_then(|options| options.handoff()?.ticket);
        assert_eq!(ticket.and_then(|sealed| signer.open(&sealed)), None);
    }

    let [count, size, piece] = [count % 8, size % 16 + 1, piece % 32 + 1].map(usize::from);
    let mut blocks = BlockReader::new(count, size);
    let taken = bytes.chunks(piece).try_for_each(|bytes| blocks.extend(bytes)).and_then(|()| blocks.finish());
    let expected = (bytes.len() == count * size).then(|| Vec::from_iter(bytes.chunks(size).map(Vec::from)));
    assert_eq!(taken.map(|blocks| blocks.0.to_vec()), expected);
}
