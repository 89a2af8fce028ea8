//! Attention over the KV cache.

use super::arithmetic::{dot, softmax};
use super::kv::KvCache;
use crate::{AttentionOptions, Batch};

/// Each row also sees as many tokens after its own as `later_tokens` says, if that has an entry for it.
pub(super) fn attend(
    batch: &Batch,
    later_tokens: &[usize],
    qkv: &[Vec<f32>],
    (kv, layer): (&KvCache, usize),
    options: &AttentionOptions<Vec<f32>>,
    out: &mut [Vec<f32>],
) {
    let layer = kv.groups.layer(layer);
    let heads = layer.layout.heads;
    for (index, (((sequence, position), row), out)) in batch.rows().zip(qkv).zip(out).enumerate() {
        let causal = options.visible(position);
        let visible = causal.start..causal.end + later_tokens.get(index).unwrap_or(&0);
        let past: Vec<&[f32]> = visible.map(|at| &kv.data[kv.entry(layer, sequence, at)]).collect();
        for (head, (query, out)) in row.chunks(heads.dim).zip(out.chunks_mut(heads.dim)).enumerate() {
            let key = head / heads.group() * heads.dim;
            let value = key + heads.kv * heads.dim;
            let scale = (heads.dim as f64).sqrt();
            let mut scores: Vec<f64> = past.iter().map(|entry| dot(query, &entry[key..]) / scale).collect();
            scores.extend(options.sinks.as_ref().map(|sinks| f64::from(sinks[head])));
            let weights = softmax(&scores);
            for (i, out) in out.iter_mut().enumerate() {
                *out = past.iter().zip(&weights).map(|(entry, w)| w * f64::from(entry[value + i])).sum::<f64>() as f32;
            }
        }
    }
}

pub(super) fn attend_to_latents(
    batch: &Batch,
    [latent_queries, rope_queries]: [&Vec<Vec<f32>>; 2],
    (kv, layer): (&KvCache, usize),
    scale: f32,
    out: &mut [Vec<f32>],
) {
    let layer = kv.groups.layer(layer);
    let latent = kv.groups.latent().expect("the pool holds latents");
    let rope = layer.layout.heads.dim - latent;
    for (row, (sequence, position)) in batch.rows().enumerate() {
        let past: Vec<&[f32]> = (0..=position).map(|at| &kv.data[kv.entry(layer, sequence, at)]).collect();
        for (head, out) in out[row].chunks_mut(latent).enumerate() {
            let query =
                [&latent_queries[row][head * latent..][..latent], &rope_queries[row][head * rope..][..rope]].concat();
            let scores: Vec<f64> = past.iter().map(|key| dot(&query, key) * f64::from(scale)).collect();
            let weights = softmax(&scores);
            for (i, out) in out.iter_mut().enumerate() {
                *out = past.iter().zip(&weights).map(|(key, w)| w * f64::from(key[i])).sum::<f64>() as f32;
            }
        }
    }
}
