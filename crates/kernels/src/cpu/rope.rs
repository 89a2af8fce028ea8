//! Rotates queries and keys, and writes keys and values to the KV pool.

use super::entry::Entry;
use super::kv::{KvCache, PAGE, Slots};
use super::memory::{Buffer, Disjoint};
use super::pool::Pool;
use super::simd::{Simd, vectorized};
use crate::{KvGroups, KvLayer};

/// Rotates each row's queries and keys, and writes its keys and values to its slot.
pub(crate) fn rope_and_store<S: Simd>(
    simd: S,
    pool: &Pool,
    (qkv, angles): (&mut Buffer, &Buffer),
    slots: &Slots,
    (kv, layer): (&mut KvCache, KvLayer),
) {
    let heads = layer.layout.heads;
    let pages = kv.pages(&layer);
    assert!(qkv.width == heads.qkv_width() && angles.width <= heads.dim && kv.groups.latent().is_none());
    let slots = slots.in_layer(&layer);
    let qkv = qkv.share();
    let cache = Disjoint::new(kv.data.as_mut_slice());
    // The tokens of a page share its cache lines, so a task is one KV head of the rows that are in one page.
    let mut runs = Vec::new();
    let mut first_row = 0;
    for run in slots.chunk_by(|a, b| a / PAGE == b / PAGE) {
        runs.push(first_row..first_row + run.len());
        first_row += run.len();
    }
    let tasks = runs.len() * heads.kv;
    pool.run(tasks, pool.grain(tasks, heads.kv), &|_, own| {
        vectorized!(simd, {
            for (run, head) in own.map(|task| (task / heads.kv, task % heads.kv)) {
                for row in runs[run].clone() {
                    let (cos, sin) = cosines_and_sines(angles, row);
                    // SAFETY: these heads of this row belong to one task.
                    let [queries, key, value] = unsafe {
                        [
                            qkv.columns(row, head * heads.group() * heads.dim, heads.group() * heads.dim),
                            qkv.columns(row, (heads.query + head) * heads.dim, heads.dim),
                            qkv.columns(row, (heads.query + heads.kv + head) * heads.dim, heads.dim),
                        ]
                    };
                    for query in queries.chunks_exact_mut(heads.dim) {
                        rotate(query, cos, sin);
                    }
                    rotate(key, cos, sin);
                    let slot = slots[row];
                    // SAFETY: `Slots` gives no other row the same slot.
                    unsafe { Entry::new(cache, &pages, pages.offset(slot, head), slot % PAGE) }.store(key, value);
                }
            }
        });
    });
}

/// Writes each row's latent and its rotated rope key to its slot.
pub(crate) fn store_latents<S: Simd>(
    simd: S,
    pool: &Pool,
    (keys, angles): (&Buffer, &Buffer),
    slots: &Slots,
    (kv, layer): (&mut KvCache, KvLayer),
) {
    let latent = kv.groups.latent().expect("the pool holds latents");
    assert!(keys.width == layer.layout.heads.dim && angles.width == keys.width - latent);
    let pages = kv.pages(&layer);
    let slots = slots.in_layer(&layer);
    let cache = Disjoint::new(kv.data.as_mut_slice());
    pool.run(slots.len(), PAGE, &|_, rows| {
        vectorized!(simd, {
            for row in rows {
                let (latent, rope_key) = keys.row(row)[..keys.width].split_at(latent);
                let rotated = &mut [0.0; KvGroups::MAX_ROPE_KEY][..rope_key.len()];
                rotated.copy_from_slice(rope_key);
                let (cos, sin) = cosines_and_sines(angles, row);
                rotate(rotated, cos, sin);
                let slot = slots[row];
                // SAFETY: `Slots` gives no other row the same slot.
                unsafe { Entry::new(cache, &pages, pages.offset(slot, 0), slot % PAGE) }.store_latent(latent, rotated);
            }
        });
    });
}

/// Rotates each head of one row of queries.
pub(crate) fn rope_queries<S: Simd>(simd: S, queries: &mut [f32], head_dim: usize, angles: &Buffer, row: usize) {
    vectorized!(simd, {
        let (cos, sin) = cosines_and_sines(angles, row);
        for query in queries.chunks_exact_mut(head_dim) {
            rotate(query, cos, sin);
        }
    });
}

/// Writes one row's cosines, and then its sines. `position` gives the row's position for the frequency at an index.
pub(crate) fn write_angles(position: impl Fn(usize) -> usize, frequencies: &[f32], scale: f32, out: &mut [f32]) {
    let (cos, sin) = out.split_at_mut(frequencies.len());
    for (index, ((frequency, cos), sin)) in frequencies.iter().zip(cos).zip(sin).enumerate() {
        let angle = position(index) as f32 * frequency;
        (*cos, *sin) = (angle.cos() * scale, angle.sin() * scale);
    }
}

#[inline(always)]
fn cosines_and_sines(angles: &Buffer, row: usize) -> (&[f32], &[f32]) {
    angles.row(row)[..angles.width].split_at(angles.width / 2)
}

/// Elements past twice the number of angles stay as they are.
#[inline(always)]
fn rotate(head: &mut [f32], cos: &[f32], sin: &[f32]) {
    let (first, second) = head.split_at_mut(cos.len());
    for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}
