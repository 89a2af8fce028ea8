//! Harmony with gpt-oss's real token ids.

mod parse;
mod render;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use hilt_harmony::{Encoding, Vocabulary};
use hilt_protocol::ApiError;
use tiktoken_rs::CoreBPE;

const FIRST_CONTROL: u32 = 199_998;

struct O200k {
    bpe: CoreBPE,
    bytes: Vec<Vec<u8>>,
}

impl Vocabulary for O200k {
    fn control_id(&self, spelling: &str) -> Option<u32> {
        self.bpe.encode_with_special_tokens(spelling).first().copied()
    }

    fn text_bytes(&self, id: u32) -> &[u8] {
        self.bytes.get(id as usize).map_or(&[], Vec::as_slice)
    }

    fn encode_text(&self, text: &str) -> Result<Vec<u32>, ApiError> {
        Ok(self.bpe.encode_ordinary(text))
    }
}

static O200K: LazyLock<Arc<O200k>> = LazyLock::new(|| {
    let bpe = tiktoken_rs::o200k_harmony().unwrap();
    let bytes = (0..FIRST_CONTROL).map(|id| bpe.decode_bytes(&[id]).unwrap()).collect();
    Arc::new(O200k { bpe, bytes })
});

fn encoding() -> Encoding {
    static ENCODING: LazyLock<Encoding> = LazyLock::new(|| Encoding::new(O200K.clone()).unwrap());
    ENCODING.clone()
}

/// Control tokens are read as such.
fn encode(text: &str) -> Vec<u32> {
    O200K.bpe.encode_with_special_tokens(text)
}

fn decode(ids: &[u32]) -> String {
    O200K.bpe.decode(ids).unwrap()
}

/// One of the files in `test-data/` of openai/harmony.
fn golden(name: &str) -> String {
    let folder = std::env::var_os("HILT_PUBLIC_DATA").unwrap();
    std::fs::read_to_string(Path::new(&folder).join(format!("harmony/test_{name}.txt"))).unwrap().trim_end().into()
}
