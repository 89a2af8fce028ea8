//! The reference's KV pool, and its pool of recurrent states.

use std::ops::Range;

use crate::state::StateRun;
use crate::{KvGroups, KvLayer, KvLayout, KvScales, Sequence, StateLayout};

/// The reference's KV pool.
pub struct KvCache {
    pub(super) groups: KvGroups,
    /// The elements of a block.
    block_len: usize,
    /// `[block][token][layer of the block's group][keys, then values][kv head][dim]`. A pool of latents has no values.
    pub(super) data: Vec<f32>,
    /// For each layer. Only a pool of FP8 uses them.
    pub(super) scales: Vec<KvScales>,
    pub(super) state_layout: StateLayout,
    /// `[slot][number]`.
    pub(super) states: Vec<f32>,
}

impl KvCache {
    pub(super) fn new(groups: &KvGroups) -> Self {
        let block_len = groups.largest(|layout| block_len(layout, groups.latent()));
        let data = vec![0.0; groups.blocks() * block_len];
        let scales = vec![KvScales::ONE; groups.layer_count()];
        Self { groups: groups.clone(), block_len, data, scales, state_layout: StateLayout::NONE, states: Vec::new() }
    }

    /// Where a layer keeps the keys and values of one position of a sequence.
    pub(super) fn entry(&self, layer: KvLayer, sequence: &Sequence, position: usize) -> Range<usize> {
        let KvLayout { layers, tokens_per_block, .. } = layer.layout;
        let block = layer.block_table(&sequence.blocks)[position / tokens_per_block];
        let len = entry_len(layer.layout, self.groups.latent());
        let start = self.block(block).start + (position % tokens_per_block * layers + layer.index) * len;
        start..start + len
    }

    pub(super) fn block(&self, block: u32) -> Range<usize> {
        self.groups.block_range(block, self.block_len)
    }

    /// Calls `update(row, state)` for each row of the runs, on the state that has these `numbers` of a slot.
    pub(super) fn update_states(
        &mut self,
        runs: &[StateRun],
        numbers: Range<usize>,
        mut update: impl FnMut(usize, &mut [f32]),
    ) {
        for run in runs {
            let mut state = match run.from {
                Some(slot) => self.states[self.state_layout.slot_range(slot)][numbers.clone()].to_vec(),
                None => vec![0.0; numbers.len()],
            };
            for row in run.rows.clone() {
                update(row, &mut state);
            }
            self.states[self.state_layout.slot_range(run.to)][numbers.clone()].copy_from_slice(&state);
        }
    }
}

/// The elements that a block of this layout needs.
pub(super) fn block_len(layout: KvLayout, latent: Option<usize>) -> usize {
    layout.tokens_per_block * layout.layers * entry_len(layout, latent)
}

fn entry_len(KvLayout { heads, .. }: KvLayout, latent: Option<usize>) -> usize {
    if latent.is_some() { heads.dim } else { 2 * heads.kv * heads.dim }
}
