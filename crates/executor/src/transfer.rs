//! KV on its way from one executor to another.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The properties that two executors must agree on to exchange KV.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KvFormat {
    /// A digest of the model.
    pub model: String,
    /// What the weights and the KV are rounded to.
    pub precision: String,
    /// The order of a block's bytes.
    pub layout: String,
    /// Tokens in a block.
    pub tokens_per_block: usize,
    /// Bytes in a block.
    pub block_bytes: usize,
}

impl KvFormat {
    /// How many blocks of a prompt are handed over: the whole ones before its last token, whose logits are needed.
    pub fn blocks_of(&self, prompt_tokens: usize) -> usize {
        prompt_tokens.saturating_sub(1) / self.tokens_per_block
    }
}

/// The first blocks of a prompt, in order, and then any [blocks of state](crate::Executor::state_blocks).
#[derive(Clone, Default, PartialEq, Eq)]
pub struct KvBlocks(pub Arc<Vec<Vec<u8>>>);

impl KvBlocks {
    /// The total size of the blocks, in bytes.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(Vec::len).sum()
    }
}

impl fmt::Debug for KvBlocks {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} KV blocks", self.0.len())
    }
}
