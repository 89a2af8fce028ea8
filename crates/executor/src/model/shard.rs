//! Which part of a model each rank has, under tensor and expert parallelism.
//!
//! Every rank has the whole residual stream. In each branch of a layer, a rank has some of the heads, the width or the
//! experts, so it computes a partial sum of the branch's output. One all-reduce adds these up. Norms, routers and other
//! small weights are replicated on every rank.

use std::ops::Range;

use hilt_kernels::{Heads, Rank, RecurrentHeads};

use super::selection::Selection;
use super::spec::{LayerSpec, MixerSpec, ModelSpec};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shard {
    pub(crate) rank: Rank,
    /// How many groups of consecutive ranks the experts are distributed over. The ranks of a group split each of its
    /// experts by width.
    pub(crate) expert_groups: usize,
}

impl Default for Shard {
    /// The whole model.
    fn default() -> Self {
        Self { rank: Rank::ALONE, expert_groups: 1 }
    }
}

impl Shard {
    pub(crate) fn is_whole(self) -> bool {
        self.rank == Rank::ALONE
    }

    /// Whether this is the first rank, which adds the terms that a sum must include only once, such as a bias.
    pub(crate) fn is_first(self) -> bool {
        self.rank.index == 0
    }

    /// This rank's heads out of `count`. With fewer heads than ranks, neighbouring ranks share a head.
    pub(crate) fn heads(self, count: usize) -> Selection {
        let first = self.rank.index * count / self.rank.count;
        Selection::of_range(count, first..first + self.head_count(count))
    }

    fn head_count(self, count: usize) -> usize {
        count.div_ceil(self.rank.count)
    }

    pub(crate) fn attention_heads(self, heads: Heads) -> Heads {
        Heads { query: self.head_count(heads.query), kv: self.head_count(heads.kv), ..heads }
    }

    pub(crate) fn recurrent_heads(self, heads: RecurrentHeads) -> RecurrentHeads {
        let is_tiled = heads.is_tiled && self.is_whole();
        RecurrentHeads { key: self.head_count(heads.key), value: self.head_count(heads.value), is_tiled, ..heads }
    }

    /// The value heads that belong to this rank's key heads. In a tiled layer they are not contiguous.
    pub(crate) fn value_heads(self, heads: RecurrentHeads) -> Selection {
        let own = self.heads(heads.value);
        if !heads.is_tiled || self.is_whole() {
            return own;
        }
        let per_key = heads.value / heads.key;
        Selection::new(heads.value, own.iter().map(|head| head % per_key * heads.key + head / per_key))
    }

    /// This rank's experts out of `count`.
    pub(crate) fn experts(self, count: usize) -> Range<usize> {
        let group = self.rank.index / self.within_expert_group().count;
        let len = count / self.expert_groups;
        group * len..(group + 1) * len
    }

    /// This rank's position among the ranks that share its experts.
    pub(crate) fn within_expert_group(self) -> Rank {
        let count = self.rank.count / self.expert_groups;
        Rank { index: self.rank.index % count, count }
    }

    /// The model with only this rank's heads. The rank's caches and step buffers are sized from it.
    pub(crate) fn with_own_heads(self, model: &ModelSpec) -> ModelSpec {
        let mut model = model.clone();
        for layer in &mut model.layers {
            match &mut layer.mixer {
                MixerSpec::None => {}
                MixerSpec::Attention(spec) => spec.heads = self.attention_heads(spec.heads),
                MixerSpec::LatentAttention(spec) => spec.heads = self.head_count(spec.heads),
                MixerSpec::DeltaNet(spec) => spec.heads = self.recurrent_heads(spec.heads),
                MixerSpec::Mamba2(spec) => spec.heads = self.recurrent_heads(spec.heads),
                MixerSpec::ShortConv(spec) => spec.channels = self.head_count(spec.channels),
            }
        }
        model
    }

    /// Fails unless the model can be divided among so many ranks.
    pub(crate) fn check(self, model: &ModelSpec) -> Result<(), String> {
        if self.expert_groups > 1 && model.first_experts().is_none() {
            return Err(format!("ep_size is {}, but the model has no experts", self.expert_groups));
        }
        let Some(cause) = model.layers.iter().find_map(|layer| self.misfit(layer)) else { return Ok(()) };
        let fits = |&count: &usize| {
            let shard = Self { rank: Rank { index: 0, count }, expert_groups: 1 };
            model.layers.iter().all(|layer| shard.misfit(layer).is_none())
        };
        let sizes = Vec::from_iter((1..=USUAL_MOST_RANKS).filter(fits).map(|count| count.to_string()));
        Err(format!("{cause}; of the sizes up to {USUAL_MOST_RANKS}, tp_size can be {}", sizes.join(", ")))
    }

    /// Why a layer cannot be divided, if it cannot.
    fn misfit(self, layer: &LayerSpec) -> Option<String> {
        let ranks = self.rank.count;
        let (divided, shared) = match &layer.mixer {
            MixerSpec::None => (None, None),
            MixerSpec::Attention(spec) => {
                (Some((spec.heads.query, "attention heads")), Some((spec.heads.kv, "KV heads")))
            }
            MixerSpec::LatentAttention(spec) => (Some((spec.heads, "attention heads")), None),
            MixerSpec::DeltaNet(spec) => (Some((spec.heads.value, "value heads")), Some((spec.heads.key, "key heads"))),
            MixerSpec::Mamba2(spec) => {
                (Some((spec.heads.value, "Mamba heads")), Some((spec.heads.key, "Mamba groups")))
            }
            MixerSpec::ShortConv(spec) => (Some((spec.channels, "channels")), None),
        };
        if let Some((count, name)) = divided.filter(|(count, _)| !count.is_multiple_of(ranks)) {
            return Some(format!("tp_size {ranks} does not divide the model's {count} {name}"));
        }
        if let Some((count, name)) =
            shared.filter(|&(count, _)| !count.is_multiple_of(ranks) && !ranks.is_multiple_of(count))
        {
            return Some(format!(
                "tp_size {ranks} neither divides the model's {count} {name} nor is a multiple of them"
            ));
        }
        let experts = layer.mlp.experts();
        if let Some(experts) = experts.filter(|experts| !experts.count.is_multiple_of(self.expert_groups)) {
            return Some(format!(
                "ep_size {} does not divide the model's {} experts",
                self.expert_groups, experts.count
            ));
        }
        let mlps = [
            layer.mlp.dense(),
            experts.map(|experts| experts.expert),
            experts.and_then(|experts| experts.shared_expert),
        ];
        let narrow = mlps.into_iter().flatten().find(|mlp| mlp.intermediate < ranks)?;
        Some(format!("tp_size {ranks} is more than the width of the model's MLP, which is {}", narrow.intermediate))
    }
}

/// The most GPUs that one machine usually has.
const USUAL_MOST_RANKS: usize = 8;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Preset;

    fn shards(count: usize, expert_groups: usize) -> impl Iterator<Item = Shard> {
        Rank::all(count).map(move |rank| Shard { rank, expert_groups })
    }

    #[test]
    fn each_rank_has_the_key_heads_of_its_own_heads() {
        for (ranks, key, is_tiled) in [(2, 4, false), (8, 2, false), (2, 4, true), (8, 2, true)] {
            let heads = RecurrentHeads { key, value: 8, key_dim: 1, value_dim: 1, is_tiled };
            let key_of = |value: usize| if is_tiled { value % key } else { value / (8 / key) };
            let mut all = Vec::new();
            for shard in shards(ranks, 1) {
                let own = shard.recurrent_heads(heads);
                let expected =
                    shard.heads(key).iter().flat_map(|key| vec![key; own.value / own.key]).collect::<Vec<_>>();
                assert_eq!(Vec::from_iter(shard.value_heads(heads).iter().map(key_of)), expected);
                all.extend(shard.value_heads(heads).iter());
            }
            all.sort_unstable();
            assert_eq!(all, Vec::from_iter(0..8));
        }
    }

    #[test]
    fn neighbouring_ranks_divide_the_same_experts() {
        let places = shards(4, 2).map(|shard| (shard.experts(6), shard.within_expert_group().index));
        assert_eq!(Vec::from_iter(places), [(0..3, 0), (0..3, 1), (3..6, 0), (3..6, 1)]);
    }

    #[test]
    fn a_size_that_does_not_fit_is_refused_with_those_that_do() {
        let check = |ranks, groups| shards(ranks, groups).next().unwrap().check(&Preset::Llama8b.config().spec());
        assert_eq!([check(8, 1), check(16, 1)], [Ok(()), Ok(())]);
        let expected =
            "tp_size 3 does not divide the model's 32 attention heads; of the sizes up to 8, tp_size can be 1, 2, 4, 8";
        assert_eq!(check(3, 1).unwrap_err(), expected);
        assert_eq!(check(2, 2).unwrap_err(), "ep_size is 2, but the model has no experts");
    }
}
