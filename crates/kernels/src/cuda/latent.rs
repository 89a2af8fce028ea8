//! The launches that write latents to the pool, and that attend to them.

use std::f32::consts::LOG2_E;

use super::driver::{ATTENTION_SHARED_BYTES, Grid};
use super::kv::KvCache;
use super::plan::LatentWork;
use super::{
    Buffer, Cuda, LATENT, LATENT_PART_LEN, LATENT_ROWS, LATENT_SHARED_BYTES, LATENT_THREADS, LatentAttention,
    PARTIALS_PER_MULTIPROCESSOR, StoreLatent,
};

const _: () = assert!(LATENT_SHARED_BYTES as usize <= ATTENTION_SHARED_BYTES);
const _: () = assert!(4 * (LATENT_ROWS * LATENT_PART_LEN) as usize <= 3 * PARTIALS_PER_MULTIPROCESSOR);

impl Cuda {
    pub(super) fn store_latents(&mut self, keys: &Buffer, angles: &Buffer, kv: &KvCache, layer: usize) {
        let layer = kv.groups.layer(layer);
        let view = kv.latent_view(layer);
        assert!(keys.width == layer.layout.heads.dim && angles.width <= view.rope as usize);
        self.assert_rows(&[keys, angles]);
        let parameters = StoreLatent {
            kv: view,
            keys: keys.data.ptr,
            angles: angles.data.ptr,
            slots: self.kv_slots(layer),
            keys_stride: keys.stride() as u32,
            angles_stride: angles.stride() as u32,
            pairs: angles.width as u32 / 2,
            unused: 0,
        };
        let threads = ((view.padded_latent + view.padded_rope) / 2).next_multiple_of(32);
        self.launch("store_latent", Grid([self.step.rows, 1, 1], threads, 0), parameters);
    }

    pub(super) fn attend_to_latents(
        &mut self,
        [latent_queries, rope_queries]: [&Buffer; 2],
        kv: &KvCache,
        layer: usize,
        scale: f32,
        out: &Buffer,
    ) {
        let layer = kv.groups.layer(layer);
        let view = kv.latent_view(layer);
        let heads = layer.layout.heads.query;
        assert!(latent_queries.width == heads * view.latent as usize && out.width == latent_queries.width);
        assert!(rope_queries.width == heads * view.rope as usize);
        self.assert_rows(&[latent_queries, rope_queries, out]);
        let LatentWork { pieces, merges } = self.latent_work(layer);
        let parameters = LatentAttention {
            kv: view,
            latent_queries: latent_queries.data.ptr,
            rope_queries: rope_queries.data.ptr,
            out: out.data.ptr,
            pieces: pieces.ptr,
            merges: merges.ptr,
            partials: self.partials.ptr,
            latent_stride: latent_queries.stride() as u32,
            rope_stride: rope_queries.stride() as u32,
            scale: scale * LOG2_E,
            unused: 0,
        };
        self.launch("attention_latent", Grid([pieces.len, 1, 1], LATENT_THREADS, LATENT_SHARED_BYTES), parameters);
        if merges.len > 0 {
            let most_tokens = self.step.batch.sequences.iter().map(|sequence| sequence.len).max().unwrap_or(1);
            // Steps with drafts of any lengths must have the same launches.
            let most_tokens = if most_tokens > 1 { self.step.rows } else { 1 };
            let rows = (LATENT_ROWS as usize).min(most_tokens * heads);
            self.launch("merge_latent_splits", Grid([merges.len, rows, 1], LATENT / 4, 0), parameters);
        }
    }
}
