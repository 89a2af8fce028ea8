//! A draft model's KV: which tokens of each sequence it has read.
//!
//! The draft model has its own KV pool, with prefix caching. It computes a sequence's tokens only when it is about to
//! draft for that sequence, so a server too busy to draft spends nothing on it.

use std::collections::HashMap;
use std::ops::Range;

use hilt_kernels::StateUpdate;

use super::DraftInput;
use crate::engine::cache::{BlockId, KvManager, SequenceKv};

pub(super) struct DraftCache {
    blocks: KvManager,
    /// By the sequence's id.
    sequences: HashMap<u64, Held>,
}

struct Held {
    kv: SequenceKv,
    /// How many of the sequence's own tokens have their KV in the pool.
    computed: usize,
    /// The guessed tokens whose KV follows that of the `computed` tokens.
    guesses: Vec<u32>,
}

impl DraftCache {
    pub(super) fn new(blocks: KvManager) -> Self {
        Self { blocks, sequences: HashMap::new() }
    }

    /// Records a sequence's new tokens, and returns how many of its tokens have KV. The last token never counts, since
    /// its logits are needed.
    pub(super) fn update(&mut self, input: &DraftInput<'_>) -> usize {
        let blocks = &mut self.blocks;
        let new = || Held {
            kv: blocks.new_salted_sequence(input.cache_salt, input.tokens.len()),
            computed: 0,
            guesses: Vec::new(),
        };
        let held = self.sequences.entry(input.id).or_insert_with(new);
        if input.tokens.len() > blocks.valid_until(&held.kv) {
            blocks.free(&mut held.kv, held.computed);
            blocks.fit_length(&mut held.kv, input.tokens.len());
            held.computed = 0;
            held.guesses.clear();
        }
        let block_size = blocks.block_size();
        let known = &input.tokens[..input.tokens.len() - 1];
        blocks.hash_blocks(&mut held.kv, input.tokens);

        let before = held.computed.min(known.len());
        let right = held.guesses.drain(..).zip(&known[before..]).take_while(|(guess, token)| guess == *token).count();
        held.computed = before + right;
        blocks.publish(&held.kv, before / block_size..held.computed / block_size);
        blocks.settle(&mut held.kv, held.computed);
        // A recurrent state cannot go back by a token, as it must if the sequence has not grown since its last draft.
        if !blocks.has_state_at(&held.kv, held.computed) {
            blocks.free(&mut held.kv, held.computed);
            held.computed = 0;
        }
        if let Some(end) = blocks.reuse_cached(&mut held.kv, held.computed / block_size..known.len() / block_size) {
            held.computed = end * block_size;
        }
        held.computed
    }

    /// How many of a sequence's tokens had KV at its last draft. `None` if the cache holds nothing for the sequence.
    pub(super) fn computed(&self, id: u64) -> Option<usize> {
        self.sequences.get(&id).map(|held| held.computed)
    }

    /// Allocates blocks for a sequence's positions up to `end`. If necessary, evicts sequences that are not in
    /// `wanted`.
    pub(super) fn reserve(&mut self, id: u64, end: usize, wanted: &[DraftInput<'_>]) -> bool {
        let fits =
            |cache: &Self| cache.blocks.room_with(&cache.sequences[&id].kv, cache.blocks.available_blocks()) >= end;
        if !fits(self) {
            let is_idle = |id: &u64| wanted.iter().all(|input| input.id != *id);
            for idle in self.sequences.keys().copied().filter(is_idle).collect::<Vec<_>>() {
                self.forget(idle);
            }
        }
        if !fits(self) {
            return false;
        }
        let held = self.sequences.get_mut(&id).expect("`update` has added it");
        self.blocks.allocate(&mut held.kv, end);
        true
    }

    /// Plans a step for a sequence's own tokens, up to `end`. False if there is no room for its recurrent state.
    pub(super) fn plan_tokens(&mut self, id: u64, end: usize) -> bool {
        let held = self.sequences.get_mut(&id).expect("`update` has added it");
        if !self.blocks.has_room_for_state(&held.kv, held.computed) {
            return false;
        }
        self.blocks.plan_states(&mut held.kv, held.computed..end);
        let block_size = self.blocks.block_size();
        self.blocks.publish(&held.kv, held.computed / block_size..end / block_size);
        held.computed = end;
        true
    }

    /// Plans a step for one guessed token, after the sequence's own tokens and any earlier guesses. Returns false if
    /// there is no room for its recurrent state.
    pub(super) fn plan_guess(&mut self, id: u64, guess: u32) -> bool {
        let held = self.sequences.get_mut(&id).expect("`update` has added it");
        if self.blocks.spare_states(&held.kv) == 0 {
            return false;
        }
        self.blocks.plan_guess_state(&mut held.kv, held.computed + held.guesses.len());
        held.guesses.push(guess);
        true
    }

    /// What the planned step, which has these positions of a sequence, does with its recurrent state.
    pub(super) fn state_update(&self, id: u64, positions: Range<usize>) -> Option<StateUpdate> {
        self.blocks.state_update(&self.sequences[&id].kv, positions)
    }

    pub(super) fn block_tables(&self, id: u64) -> Vec<BlockId> {
        self.sequences[&id].kv.block_tables()
    }

    pub(super) fn is_long(&self, id: u64) -> bool {
        self.sequences[&id].kv.is_long()
    }

    /// Gives back a sequence's blocks. The full ones stay cached.
    pub(super) fn forget(&mut self, id: u64) {
        if let Some(mut held) = self.sequences.remove(&id) {
            self.blocks.free(&mut held.kv, held.computed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::cache::{CacheConfig, CacheKind};
    use crate::engine::speculation::greedy_input as input;

    const BLOCK: usize = 4;

    fn cache(groups: Vec<CacheKind>) -> DraftCache {
        let config = CacheConfig {
            groups,
            blocks_per_group: 14,
            block_size: BLOCK,
            max_step_tokens: 64,
            reuse_blocks: true,
            short_context: None,
            states: None,
        };
        DraftCache::new(KvManager::new(config))
    }

    /// Stands for the device's pool. Each slot holds the tokens that its KV was computed from.
    #[derive(Default)]
    struct Pool(HashMap<(BlockId, usize), (usize, Vec<u32>)>);

    impl Pool {
        /// Computes the last of `tokens`, and checks all that it attends to.
        fn compute(&mut self, tables: &[BlockId], windows: [usize; 2], tokens: &[u32]) {
            for (group, (table, window)) in tables.chunks(tables.len() / 2).zip(windows).enumerate() {
                let slot = |position: usize| (table[position / BLOCK], position % BLOCK);
                self.0.insert(slot(tokens.len() - 1), (group, tokens.to_vec()));
                for position in tokens.len().saturating_sub(window)..tokens.len() {
                    assert_eq!(self.0[&slot(position)], (group, tokens[..=position].to_vec()));
                }
            }
        }
    }

    #[test]
    fn a_sequence_sees_only_its_own_kv_through_sharing_eviction_and_wrong_guesses() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut cache = cache(vec![CacheKind::Full, CacheKind::SlidingWindow(6)]);
        let mut pool = Pool::default();
        let mut sequences: Vec<(u64, Vec<u32>)> = Vec::new();
        let (mut drafts, mut refusals) = (0, 0);
        for step in 0..3000 {
            for (id, _) in sequences.extract_if(.., |(_, tokens)| tokens.len() > 45 || rng.u8(..30) == 0) {
                cache.forget(id);
            }
            if sequences.len() < 5 {
                sequences.push((step, (0..rng.usize(1..30)).map(|at| u32::from(at > 12 && rng.bool())).collect()));
            }
            let inputs: Vec<_> =
                sequences.iter().filter(|_| rng.u8(..4) > 0).map(|(id, tokens)| input(*id, tokens)).collect();
            for input in &inputs {
                let computed = cache.update(input);
                if !cache.reserve(input.id, input.tokens.len() + 2, &inputs) {
                    refusals += 1;
                    continue;
                }
                let end = input.tokens.len().min(computed + 16);
                assert!(cache.plan_tokens(input.id, end));
                let mut tokens = input.tokens[..end].to_vec();
                for _ in 0..if end == input.tokens.len() { 2 } else { 0 } {
                    assert!(cache.plan_guess(input.id, *tokens.push_mut(rng.u32(..2))));
                    drafts += 1;
                }
                for len in computed + 1..=tokens.len() {
                    pool.compute(&cache.block_tables(input.id), [usize::MAX, 6], &tokens[..len]);
                }
            }
            cache.blocks.audit(cache.sequences.values().map(|held| &held.kv));
            for (_, tokens) in &mut sequences {
                tokens.extend((0..rng.usize(1..4)).map(|_| rng.u32(..2)));
            }
        }
        assert!(drafts > 1000 && refusals > 100, "{drafts} {refusals}");
    }

    #[test]
    fn the_next_turn_reuses_every_whole_block() {
        let mut cache = cache(vec![CacheKind::Full]);
        let tokens: Vec<u32> = (0..20).collect();
        let first = input(1, &tokens[..2 * BLOCK]);
        assert_eq!(cache.update(&first), 0);
        assert!(cache.reserve(1, 2 * BLOCK, &[]));
        assert!(cache.plan_tokens(1, 2 * BLOCK));
        cache.forget(1);
        assert_eq!(cache.update(&input(2, &tokens)), 2 * BLOCK);
        assert_eq!(cache.update(&DraftInput { cache_salt: Some("other"), ..input(3, &tokens) }), 0);
    }
}
