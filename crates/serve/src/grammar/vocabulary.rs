//! The model's tokenizer, as llguidance sees it.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};

use crate::text::Tokenizer;

/// The limits on Earley items in one row, and in all the rows that one mask explores. They exceed llguidance's
/// defaults, which are too low for the most tools or optional properties that Hilt allows.
const MAX_ITEMS_IN_ROW: usize = 6_000;
const MAX_ITEMS_IN_STEP: usize = 150_000;

pub(super) struct TokenVocabulary {
    pub(super) factory: ParserFactory,
    /// The environment in which llguidance tokenizes grammar-forced text the way the model expects. It is `None` for
    /// SentencePiece, which would tokenize each fragment as if it started a text.
    pub(super) forcing: Option<TokEnv>,
    /// The environment in which the model may generate forced text with any tokenization.
    pub(super) plain: TokEnv,
}

struct Environment {
    tokenizer: Arc<Tokenizer>,
    trie: Arc<TokTrie>,
    is_canonical: bool,
}

impl TokenVocabulary {
    /// `vocab_size` is the number of logits. Ids that the tokenizer lacks have no bytes, and are never allowed.
    pub(super) fn new(tokenizer: &Arc<Tokenizer>, eos_tokens: &[u32], vocab_size: usize) -> Result<Self, String> {
        let first_eos = *eos_tokens.first().ok_or("the model has no EOS token to end a constrained reply with")?;
        let vocabulary = tokenizer.vocabulary();
        let words = (0..vocab_size as u32).map(|id| {
            let is_special = vocabulary.is_control(id) || eos_tokens.contains(&id);
            let marker = is_special.then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(vocabulary.bytes(id).iter().copied()).collect()
        });
        let trie = TokTrie::from(&TokRxInfo::new(vocab_size as u32, first_eos), &words.collect::<Vec<_>>());
        let trie = Arc::new(trie.with_eos_tokens(eos_tokens));
        let environment = |is_canonical| -> TokEnv {
            Arc::new(Environment { tokenizer: Arc::clone(tokenizer), trie: Arc::clone(&trie), is_canonical })
        };

        let plain = environment(false);
        let mut factory = ParserFactory::new_simple(&plain).map_err(|cause| cause.to_string())?;
        let limits = factory.quiet().limits_mut();
        limits.max_items_in_row = MAX_ITEMS_IN_ROW;
        limits.step_max_items = MAX_ITEMS_IN_STEP;
        // Verbose errors quote the reply so far and the whole grammar.
        limits.verbose_errors = false;
        Ok(Self { factory, forcing: (!vocabulary.pads_start).then(|| environment(true)), plain })
    }
}

impl TokenizerEnv for Environment {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// The tokens that the model would expect for this text, where they spell it exactly.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let ids = self.tokenizer.encode(&self.tokenizer.escape(text)).unwrap_or_default();
            let is_exact = ids.iter().flat_map(|&id| self.trie.token(id)).eq(text.as_bytes());
            if is_exact { ids } else { self.trie.greedy_tokenize(text.as_bytes()) }
        })
    }

    fn tokenize_is_canonical(&self) -> bool {
        self.is_canonical
    }
}
