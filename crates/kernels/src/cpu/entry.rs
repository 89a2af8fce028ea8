//! One token's key and value in one page of the KV pool: writing them, and reading them back.

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::kv::{IntegerElement, MAX_HEAD_DIM, PAGE, PageType, Pages};
use super::memory::Disjoint;
use super::pairs::WORDS;
use crate::kv_integers::to_f16;
use crate::{CODE_GROUP, KvIntegers};

type Head<E> = [E; MAX_HEAD_DIM];

/// A token's place in a page. No other thread uses that token's elements meanwhile.
pub(crate) struct Entry<'a> {
    memory: Disjoint<'a, u8>,
    pages: &'a Pages,
    /// The page's first byte.
    page: usize,
    token: usize,
}

impl<'a> Entry<'a> {
    /// # Safety
    /// No other entry for this token of this page may be in use.
    #[inline(always)]
    pub(crate) unsafe fn new(memory: Disjoint<'a, u8>, pages: &'a Pages, page: usize, token: usize) -> Self {
        Self { memory, pages, page, token }
    }

    #[inline(always)]
    pub(crate) fn store(&self, key: &[f32], value: &[f32]) {
        match self.pages.kind {
            PageType::F32 => self.store_floats(key, value),
            PageType::F16 => {
                let mut halves = [[f16::ZERO; MAX_HEAD_DIM]; 2];
                let [key_halves, value_halves] = halves.each_mut().map(|halves| &mut halves[..key.len()]);
                to_f16(&mut padded(key)[..key.len()], key_halves);
                to_f16(&mut padded(value)[..key.len()], value_halves);
                self.store_floats(key_halves, value_halves);
            }
            PageType::Integers(KvIntegers::Int16) => self.store_integers::<i16>(key, value),
            PageType::Integers(KvIntegers::Int8) => self.store_integers::<i8>(key, value),
        }
    }

    /// Stores a token's latent and rope key in a page of latents.
    #[inline(always)]
    pub(crate) fn store_latent(&self, latent: &[f32], rope_key: &[f32]) {
        let Pages { padded_dim, value_stride, values_start, .. } = *self.pages;
        // Scores are summed over the padding too, so it is written as zeros.
        for (start, len, part) in [(0, padded_dim, latent), (padded_dim, value_stride - padded_dim, rope_key)] {
            let index = self.token * value_stride + start;
            let floats = &mut padded(part)[..len];
            if matches!(self.pages.kind, PageType::F32) {
                self.write(values_start, index, floats);
            } else {
                let halves = &mut [f16::ZERO; MAX_HEAD_DIM][..len];
                to_f16(floats, halves);
                self.write(values_start, index, halves);
            }
        }
    }

    /// The key and the value, from a page of 16-bit numbers.
    #[inline(always)]
    pub(crate) fn load(&self) -> [Head<f32>; 2] {
        let Pages { dim, padded_dim, keys_start, values_start, .. } = *self.pages;
        let [mut key, mut value] = [[0.0; MAX_HEAD_DIM]; 2];
        match self.pages.kind {
            PageType::F16 => {
                let mut halves = [f16::ZERO; MAX_HEAD_DIM];
                for (i, half) in halves[..dim].iter_mut().enumerate() {
                    *half = self.read(keys_start, i * PAGE + self.token);
                }
                halves[..dim].convert_to_f32_slice(&mut key[..dim]);
                for (i, half) in halves[..dim].iter_mut().enumerate() {
                    *half = self.read(values_start, self.token * padded_dim + i);
                }
                halves[..dim].convert_to_f32_slice(&mut value[..dim]);
            }
            PageType::Integers(KvIntegers::Int16) => {
                let key_scale: f32 = self.read(0, self.token);
                let value_scale: f32 = self.read(0, PAGE + self.token);
                for i in 0..dim {
                    key[i] = f32::from(self.read::<i16>(keys_start, self.key_index(i))) * key_scale;
                    value[i] = f32::from(self.read::<i16>(values_start, self.value_index(i))) * value_scale;
                }
            }
            PageType::F32 | PageType::Integers(KvIntegers::Int8) => unreachable!("such pages are never converted"),
        }
        [key, value]
    }

    #[inline(always)]
    fn store_floats<E: Pod>(&self, key: &[E], value: &[E]) {
        for (i, &element) in key.iter().enumerate() {
            self.write(self.pages.keys_start, i * PAGE + self.token, &[element]);
        }
        self.write(self.pages.values_start, self.token * self.pages.padded_dim, value);
    }

    #[inline(always)]
    fn store_integers<E: IntegerElement>(&self, key: &[f32], value: &[f32]) {
        let Pages { padded_dim, keys_start, values_start, .. } = *self.pages;
        let key = &mut padded(key)[..padded_dim];
        self.write(0, self.token, &[E::KIND.prepare_key(key)]);
        for (i, &element) in key.iter().enumerate() {
            self.write(keys_start, self.key_index(i), &[E::round(element)]);
        }
        let value = &mut padded(value)[..padded_dim];
        self.write(0, PAGE + self.token, &[E::KIND.prepare_value(value)]);
        for (i, &element) in value.iter().enumerate() {
            self.write(values_start, self.value_index(i), &[E::round(element)]);
        }
    }

    /// Where element `i` of the token's key is, among a page's integer keys.
    #[inline(always)]
    fn key_index(&self, i: usize) -> usize {
        let word = i / CODE_GROUP * WORDS + i % WORDS;
        2 * (word * PAGE + self.token) + place_in_word(i % CODE_GROUP / WORDS)
    }

    #[inline(always)]
    fn value_index(&self, i: usize) -> usize {
        2 * (self.token % WORDS * self.pages.padded_dim + i) + place_in_word(self.token / WORDS)
    }

    /// Writes the token's `elements`, from the `index`th element after byte `start` of the page.
    #[inline(always)]
    fn write<E: Pod>(&self, start: usize, index: usize, elements: &[E]) {
        let bytes = bytemuck::cast_slice(elements);
        // SAFETY: these elements are this token's.
        unsafe { self.memory.part(self.page + start + index * size_of::<E>(), bytes.len()) }.copy_from_slice(bytes);
    }

    #[inline(always)]
    fn read<E: Pod>(&self, start: usize, index: usize) -> E {
        // SAFETY: this element is this token's.
        bytemuck::pod_read_unaligned(unsafe {
            self.memory.part(self.page + start + index * size_of::<E>(), size_of::<E>())
        })
    }
}

/// The index in memory of a word's low (0) or high (1) half. The first element of a pair must be the low half, whatever
/// the endianness.
#[inline(always)]
fn place_in_word(half: usize) -> usize {
    if cfg!(target_endian = "little") { half } else { 1 - half }
}

#[inline(always)]
fn padded(head: &[f32]) -> Head<f32> {
    let mut padded = [0.0; MAX_HEAD_DIM];
    padded[..head.len()].copy_from_slice(head);
    padded
}
