//! The norms that queries, keys and values go through before attention.

use std::ops::Range;

use hilt_kernels::{Device, Heads, SegmentNorm};

use crate::error::StartError;
use crate::model::layers::loader::Loader;
use crate::model::spec::{AttentionSpec, QkNorm};

pub(super) struct HeadNorms<D: Device> {
    /// `q_norm` and `k_norm`, where both take each head by itself. Every device has an operation for that.
    qk_norm: Option<[D::Vector; 2]>,
    /// Any others, each with its columns.
    others: Vec<(Range<usize>, SegmentNorm<D::Vector>)>,
    heads: Heads,
    eps: f32,
}

impl<D: Device> HeadNorms<D> {
    /// Unless it `has_kv`, the layer has only queries.
    pub(super) fn load(loader: &mut Loader<'_, D>, spec: &AttentionSpec, has_kv: bool) -> Result<Self, StartError> {
        let heads = spec.heads;
        let queries = 0..heads.query_width();
        let keys = queries.end..queries.end + heads.kv * heads.dim;
        let values = keys.end..heads.qkv_width();

        let mut qk_norm = None;
        let mut others = Vec::new();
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
                others.push((queries.clone(), loader.norm("q_norm", queries.len())?));
                if has_kv {
                    others.push((keys.clone(), loader.norm("k_norm", keys.len())?));
                }
            }
        }
        if spec.v_norm && has_kv {
            others.push((values, loader.norm_with_weights(&vec![1.0; heads.dim])?));
        }
        Ok(Self { qk_norm, others, heads, eps: loader.model.norm_eps })
    }

    pub(super) fn forward(&self, device: &mut D, qkv: &mut D::Buffer) {
        if let Some(weights) = &self.qk_norm {
            device.qk_norm(qkv, self.heads, weights, self.eps);
        }
        for (columns, norm) in &self.others {
            device.norm_segments(qkv, columns.clone(), norm);
        }
    }
}
