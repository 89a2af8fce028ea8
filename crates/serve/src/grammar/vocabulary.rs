//! The model's tokenizer, as llguidance sees it.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};

use crate::text::Tokenizer;

struct Environment {
    tokenizer: Arc<Tokenizer>,
    trie: TokTrie,
}

/// `vocab_size` is the number of logits. Ids that the tokenizer lacks have no bytes, and are never allowed.
pub(super) fn factory(
    tokenizer: &Arc<Tokenizer>,
    eos_tokens: &[u32],
    vocab_size: usize,
) -> Result<ParserFactory, String> {
    let first_eos = *eos_tokens.first().ok_or("the model has no EOS token to end a constrained reply with")?;
    let vocabulary = tokenizer.vocabulary();
    let words = (0..vocab_size as u32).map(|id| {
        let is_special = vocabulary.is_control(id) || eos_tokens.contains(&id);
        is_special
            .then_some(TokTrie::SPECIAL_TOKEN_MARKER)
            .into_iter()
            .chain(vocabulary.bytes(id).iter().copied())
            .collect()
    });
    let trie = TokTrie::from(&TokRxInfo::new(vocab_size as u32, first_eos), &words.collect::<Vec<_>>());
    let environment: TokEnv =
        Arc::new(Environment { tokenizer: Arc::clone(tokenizer), trie: trie.with_eos_tokens(eos_tokens) });
    let mut factory = ParserFactory::new_simple(&environment).map_err(|cause| cause.to_string())?;
    // Verbose errors quote the reply so far and the whole grammar.
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

impl TokenizerEnv for Environment {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Text that the grammar forces is cut into the tokens that the model would expect, where that spells it exactly.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let ids = self.tokenizer.encode(&self.tokenizer.escape(text)).unwrap_or_default();
            let is_exact = ids.iter().flat_map(|&id| self.trie.token(id)).eq(text.as_bytes());
            if is_exact { ids } else { self.trie.greedy_tokenize(text.as_bytes()) }
        })
    }

    /// SentencePiece tokenizes a piece of text as if it began one.
    fn tokenize_is_canonical(&self) -> bool {
        !self.tokenizer.vocabulary().pads_start
    }
}
