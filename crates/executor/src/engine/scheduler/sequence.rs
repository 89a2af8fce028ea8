//! A request as the scheduler sees it: its tokens, and how many of them the cache holds.

use std::ops::Range;
use std::time::Duration;

use super::adapters::AdapterId;
use super::rank::Rank;
use crate::engine::cache::{BlockHash, Import, KvManager, SequenceKv};
use crate::engine::prompt_images::PromptImages;
use crate::fair_share::AccountId;
use crate::{Adapter, Class, KvBlocks, KvCounts, Request};

pub(crate) struct Sequence<T> {
    /// Whatever else the engine keeps about the request.
    pub(crate) state: T,
    /// The prompt, then the output.
    pub(crate) tokens: Vec<u32>,
    pub(crate) prompt_len: usize,
    pub(crate) images: PromptImages,
    /// The prompt's length plus the maximum output length.
    pub(super) most_tokens: usize,
    /// If set, the last of `tokens` is a placeholder for the result of this pick in the step in flight.
    pub(crate) pending_pick: Option<usize>,
    /// Whether the step in flight is sampling this sequence's next token.
    is_drawing: bool,
    /// Whether it holds blocks and states for a draft that has yet to be checked.
    pub(super) has_open_draft: bool,
    pub(crate) kv: SequenceKv,
    /// Tokens that were never computed for this sequence, because the cache had them.
    pub(crate) cached_tokens: usize,
    /// Whether the sequence has been preempted, and so released its blocks, since its last step.
    pub(crate) was_preempted: bool,
    /// Tokens whose KV is in the cache, or will be once the planned step has run.
    pub(super) computed: usize,
    /// The furthest that `computed` has ever been. Work below it is being redone after a preemption.
    most_computed: usize,
    /// Its place in the queue: lower goes first.
    pub(super) rank: Rank,
    /// The tenant's fair-share account, at the request's original priority.
    pub(super) account: AccountId,
    /// The tokens that the account has been charged for.
    charged_tokens: usize,
    pub(super) adapter: Option<AdapterId>,
    /// Whether this is a health probe that is small enough for the reserved slot and blocks.
    pub(super) fits_probe_slot: bool,
    /// The total time that the sequence has spent queued or left out of steps.
    pub(super) waited: Duration,
    /// How many later arrivals were admitted while it waited for blocks.
    pub(super) overtaken: usize,
    /// Whether it can take part in the step being planned.
    pub(super) is_ready: bool,
    /// Whether it was ready for the last step, but that step had no room for it.
    pub(super) was_left_out: bool,
    /// Whether every prompt position needs its logits, which the cache does not hold.
    scores_prompt: bool,
    /// The KV of the first blocks, as computed by another executor. It is dropped once the sequence computes a token
    /// itself.
    imported: KvBlocks,
    is_prompt_long: bool,
    block_size: usize,
}

impl<T> Sequence<T> {
    pub(super) fn new(state: T, request: &Request, rank: Rank, account: AccountId, cache: &KvManager) -> Self {
        let prompt_len = request.prompt.len();
        let most_tokens = prompt_len.saturating_add(request.max_tokens);
        let is_short = most_tokens <= Request::PROBE_TOKENS.min(cache.block_size());
        // No capacity is reserved for a probe that needs an adapter slot or the vision encoder.
        let is_plain = request.adapter.is_none() && request.images.is_empty();
        let scores_prompt = request.prompt_logprobs.is_some();
        let kv = cache.new_sequence(request);
        Self {
            state,
            tokens: request.prompt.to_vec(),
            prompt_len,
            images: PromptImages::of(request),
            most_tokens,
            pending_pick: None,
            is_drawing: false,
            has_open_draft: false,
            is_prompt_long: kv.is_long(),
            kv,
            cached_tokens: 0,
            was_preempted: false,
            computed: 0,
            most_computed: 0,
            rank,
            account,
            charged_tokens: 0,
            adapter: request.adapter.as_ref().map(Adapter::digest),
            fits_probe_slot: request.class == Class::Probe && is_short && is_plain,
            waited: Duration::ZERO,
            overtaken: 0,
            is_ready: true,
            was_left_out: false,
            scores_prompt,
            imported: if scores_prompt { KvBlocks::default() } else { request.imported_kv.clone() },
            block_size: cache.block_size(),
        }
    }

    /// Records that the step in flight is sampling the sequence's next token. Unless it then gets a placeholder, the
    /// sequence skips the next step.
    pub(crate) fn begin_draw(&mut self) {
        self.is_drawing = true;
    }

    /// Appends a placeholder for the token that `pick` will give, so that the next step can be planned without it.
    ///
    /// If `may_be_taken_back` is set, that step preserves the sequence's recurrent state, so that the row can be rolled
    /// back.
    pub(crate) fn push_placeholder(&mut self, pick: usize, may_be_taken_back: bool) {
        self.tokens.push(0);
        self.pending_pick = Some(pick);
        self.kv.keep_source_state(may_be_taken_back);
    }

    /// Removes any placeholder, so that the token which was drawn can take its place. True if there was one.
    pub(crate) fn end_draw(&mut self) -> bool {
        self.is_drawing = false;
        self.kv.keep_source_state(false);
        let had_placeholder = self.pending_pick.take().is_some();
        if had_placeholder {
            self.tokens.pop();
        }
        had_placeholder
    }

    /// Rolls back the placeholder's row, so that a later step computes it again. Call it before the next step is
    /// planned.
    pub(crate) fn take_back_row(&mut self) {
        self.computed -= 1;
    }

    /// Whether it has tokens that the step being planned could compute.
    pub(super) fn has_work(&self) -> bool {
        if self.is_drawing {
            // A sequence that was preempted meanwhile may have more than its placeholder to compute. It waits until all
            // its tokens are known.
            return self.pending_pick.is_some() && self.remaining() == 1;
        }
        self.remaining() > 0
    }

    /// Whether every image among these positions has been encoded.
    pub(super) fn has_embeddings_for(&self, positions: Range<usize>) -> bool {
        self.images.missing_at(&positions).next().is_none()
    }

    /// Its number in the order of arrival, which no other sequence has.
    pub(crate) fn arrival(&self) -> u64 {
        self.rank.arrival
    }

    pub(crate) fn is_background(&self) -> bool {
        self.rank.is_background()
    }

    /// How many of its blocks are full.
    pub(crate) fn computed_blocks(&self) -> usize {
        self.computed / self.block_size
    }

    /// The positions that its blocks have room for.
    pub(crate) fn capacity(&self) -> usize {
        self.kv.table_len() * self.block_size
    }

    /// Tokens that are known but not yet computed.
    pub(super) fn remaining(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// Returns how many tokens were computed since the last call. Cache hits and tokens recomputed after a preemption
    /// are not charged.
    pub(super) fn take_uncharged_tokens(&mut self) -> usize {
        let own_tokens = self.most_computed - self.cached_tokens;
        own_tokens - std::mem::replace(&mut self.charged_tokens, own_tokens)
    }

    /// How many tokens remain to be computed, counting at most `most_output` future output tokens.
    pub(super) fn expected_tokens(&self, most_output: usize) -> usize {
        self.remaining() + self.most_tokens.saturating_sub(self.tokens.len()).min(most_output)
    }

    /// Whether the sequence has ever computed or reused a token. If it has and is waiting, it was preempted.
    pub(super) fn has_run(&self) -> bool {
        self.most_computed > 0
    }

    pub(crate) fn has_probe_slot(&self) -> bool {
        self.kv.has_probe_blocks()
    }

    /// The most blocks that it may still need at once to compute the tokens that are known now.
    pub(super) fn missing_blocks(&self, cache: &KvManager) -> usize {
        cache.missing_blocks(&self.kv, self.tokens.len())
    }

    /// How many blocks a waiting sequence needs, given how much of its prefix is cached. Its blocks must have been
    /// hashed.
    pub(super) fn blocks_to_admit(&self, cache: &KvManager) -> usize {
        cache.blocks_to_admit(&self.kv, self.tokens.len(), self.reusable_blocks().end)
    }

    /// Whether the sequence has grown past the short context, which invalidates its KV.
    pub(super) fn has_outgrown_kv(&self, cache: &KvManager) -> bool {
        self.tokens.len() > cache.valid_until(&self.kv)
    }

    /// Readies a waiting sequence to be looked up in the cache.
    pub(super) fn prepare_to_admit(&mut self, cache: &KvManager) {
        cache.fit_length(&mut self.kv, self.tokens.len());
        self.hash_blocks(cache);
    }

    /// Whether the sequence's KV is what its prompt alone would produce. It is not if the output has made a short
    /// sequence long.
    pub(crate) fn has_prompts_kv(&self) -> bool {
        self.kv.is_long() == self.is_prompt_long
    }

    /// Hashes the full blocks, except one that contains a placeholder.
    fn hash_blocks(&mut self, cache: &KvManager) {
        let known = self.tokens.len() - usize::from(self.pending_pick.is_some());
        cache.hash_blocks(&mut self.kv, &self.tokens[..known]);
    }

    /// The indices of the blocks ahead that it could take from the cache.
    fn reusable_blocks(&self) -> Range<usize> {
        // A position whose logits are needed must be computed, and the last position's always are.
        let last = self.tokens.len() - 1;
        let first_needing_logits = if self.scores_prompt { self.most_computed.min(last) } else { last };
        self.computed_blocks()..first_needing_logits / self.block_size
    }

    /// The hash of the block that it will fill next, if all that block's tokens are known.
    pub(super) fn next_hash(&self) -> Option<BlockHash> {
        self.kv.hash(self.computed_blocks())
    }

    /// Like `next_hash`, but only if the sequence may reuse that block from the cache.
    pub(super) fn next_reusable_hash(&self) -> Option<BlockHash> {
        self.next_hash().filter(|_| !self.reusable_blocks().is_empty())
    }

    /// Whether some of the sequence's remaining tokens are being loaded from a lower cache tier.
    pub(super) fn awaits_lower_tiers(&mut self, cache: &mut KvManager) -> bool {
        let reusable = self.reusable_blocks();
        self.imported.0.is_empty() && cache.awaits_lower_tiers(&mut self.kv, reusable)
    }

    /// Whether the step being planned will make a state snapshot that lets this sequence skip further, if it waits for
    /// that step.
    pub(super) fn awaits_snapshot(&self, cache: &KvManager) -> bool {
        cache.will_have_snapshot(&self.kv, self.reusable_blocks())
    }

    /// Skips ahead over blocks that others have computed.
    pub(super) fn reuse_cached(&mut self, cache: &mut KvManager) {
        let reusable = self.reusable_blocks();
        if let Some(end) = cache.reuse_cached(&mut self.kv, reusable) {
            self.skip_to(end, cache);
        }
    }

    /// Skips ahead over the blocks that came with the request, and says which of them to write to the device. `None` if
    /// it must wait for room.
    pub(super) fn import_blocks(&mut self, cache: &mut KvManager) -> Option<Vec<Import>> {
        let indices = self.computed_blocks()..cache.prompt_blocks_in(&self.imported);
        if indices.is_empty() {
            return Some(Vec::new());
        }
        let imports = cache.import(&mut self.kv, &self.imported, indices.start)?;
        self.skip_to(indices.end, cache);
        self.publish_from(indices.start * self.block_size, cache);
        Some(imports)
    }

    /// Marks the first `blocks` blocks as computed, and counts those that the sequence never had before as cache hits.
    fn skip_to(&mut self, blocks: usize, cache: &mut KvManager) {
        self.computed = blocks * self.block_size;
        self.cached_tokens += self.computed.saturating_sub(self.most_computed);
        let reused = self.record_progress();
        cache.count(&mut self.kv, KvCounts { reused, ..KvCounts::default() });
    }

    /// Updates `most_computed`, and returns how many prompt blocks the sequence has reached for the first time.
    fn record_progress(&mut self) -> usize {
        let prompt_blocks = |tokens: usize| tokens.min(self.prompt_len).div_ceil(self.block_size);
        let entered = prompt_blocks(self.computed).saturating_sub(prompt_blocks(self.most_computed));
        self.most_computed = self.most_computed.max(self.computed);
        entered
    }

    /// Plans to compute up to `len` more tokens, and gives the positions that got room in the cache.
    ///
    /// Their blocks are published at once. Each layer writes a step's KV before it attends, so another sequence
    /// can use them in this very step.
    pub(super) fn advance(&mut self, len: usize, cache: &mut KvManager) -> Range<usize> {
        if !cache.has_room_for_state(&self.kv, self.computed) {
            return self.computed..self.computed;
        }
        let positions = self.advance_kv(len, cache);
        cache.plan_states(&mut self.kv, positions.clone());
        positions
    }

    /// Like `advance`, but does not plan recurrent state.
    fn advance_kv(&mut self, len: usize, cache: &mut KvManager) -> Range<usize> {
        if !self.imported.0.is_empty() {
            self.imported = KvBlocks::default();
        }
        let start = self.computed;
        self.computed = cache.allocate(&mut self.kv, start + len);
        let missed = self.record_progress();
        cache.count(&mut self.kv, KvCounts { missed, ..KvCounts::default() });
        self.publish_from(start, cache);
        start..self.computed
    }

    /// Publishes the computed blocks from the one that holds `position`, as far as their tokens are known.
    pub(super) fn publish_from(&mut self, position: usize, cache: &mut KvManager) {
        self.hash_blocks(cache);
        cache.publish(&self.kv, position / self.block_size..self.computed_blocks());
    }

    /// Keeps the KV of the accepted draft tokens, which are now in `tokens`, and releases the blocks of the rejected
    /// ones.
    pub(super) fn commit_draft(&mut self, cache: &mut KvManager) {
        // A sequence that was preempted after it got its draft has nothing to keep.
        if !std::mem::take(&mut self.has_open_draft) {
            return;
        }
        self.advance_kv(self.remaining().saturating_sub(1), cache);
        // The newest token has not been computed, but it keeps its block, since it is about to need it.
        cache.truncate(&mut self.kv, self.tokens.len());
    }

    /// Gives back all its blocks.
    pub(super) fn free(&mut self, cache: &mut KvManager) {
        cache.free(&mut self.kv, self.computed);
        self.images.release_before(self.tokens.len());
        self.computed = 0;
        self.has_open_draft = false;
    }
}
