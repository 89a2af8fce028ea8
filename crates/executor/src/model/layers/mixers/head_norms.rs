//! The norms that queries, keys and values go through before attention.

use std::ops::Range;

use hilt_kernels::{Device, Heads, SegmentNorm};

use crate::error::StartError;
use crate::model::layers::loader::Loader;
use crate::model::spec::{AttentionSpec, QkNorm};

pub(super) struct HeadNorms<D: Device> {
    /// `q_norm` and `k_norm`, if both normalize each head separately. Every device has an operation for that case.
    qk_norm: Option<[D::Vector; 2]>,
    /// Any other norms, each with the columns that it applies to.
    others: Vec<(Range<usize>, SegmentNorm<D::Vector>)>,
    /// The norms that also span other ranks' heads, each with this rank's columns.
    across_ranks: Vec<(Range<usize>, SegmentNorm<D::Vector>)>,
    ranks: usize,
    heads: Heads,
    eps: f32,
}

impl<D: Device> HeadNorms<D> {
    /// If `has_kv` is false, the layer has only queries.
    pub(super) fn load(loader: &mut Loader<'_, D>, spec: &AttentionSpec, has_kv: bool) -> Result<Self, StartError> {
        let shard = loader.shard;
        let heads = shard.attention_heads(spec.heads);
        let queries = 0..heads.query_width();
        let keys = queries.end..queries.end + heads.kv * heads.dim;
        let values = keys.end..heads.qkv_width();

        let mut qk_norm = None;
        let mut others = Vec::new();
        let mut across_ranks = Vec::new();
        match spec.qk_norm {
            None => {}
            Some(QkNorm::EachHead { score_scale }) => {
                // Devices divide scores by the square root of the head's width, so this undoes that.
                let factor = score_scale.map_or(1.0, |scale| scale * (heads.dim as f32).sqrt());
                let q_norm = loader.scaled_norm("q_norm", heads.dim, factor)?;
                if has_kv {
                    qk_norm = Some([q_norm.weight, loader.norm("k_norm", heads.dim)?.weight]);
                } else {
                    others.push((queries, q_norm));
                }
            }
            Some(QkNorm::AcrossHeads) => {
                let norms = if shard.is_whole() { &mut others } else { &mut across_ranks };
                let mut load = |module, count| loader.part_of_norm(module, &shard.heads(count).widened(heads.dim), 1.0);
                norms.push((queries, load("q_norm", spec.heads.query)?));
                if has_kv {
                    // If KV heads are replicated across ranks, every head is counted equally often, so the mean is
                    // unchanged.
                    norms.push((keys, load("k_norm", spec.heads.kv)?));
                }
            }
        }
        if spec.v_norm && has_kv {
            others.push((values, loader.norm_with_weights(&vec![1.0; heads.dim])?));
        }
        Ok(Self { qk_norm, others, across_ranks, ranks: shard.rank.count, heads, eps: loader.model.norm_eps })
    }

    pub(super) fn forward(&self, device: &mut D, qkv: &mut D::Buffer) {
        if let Some(weights) = &self.qk_norm {
            device.qk_norm(qkv, self.heads, weights, self.eps);
        }
        for (columns, norm) in &self.others {
            device.norm_segments(qkv, columns.clone(), norm);
        }
        for (columns, norm) in &self.across_ranks {
            device.norm_across_ranks(qkv, columns.clone(), norm, self.ranks);
        }
    }
}
