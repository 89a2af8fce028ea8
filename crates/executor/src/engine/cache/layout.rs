//! Divides a model's layers into the groups that share a block table.

use std::fmt;

use hilt_kernels::{Device, DeviceError, Dtype, Heads, KvGroups, KvIntegers, KvLayout, Operation, StateLayout};

use super::table::CacheKind;
use crate::model::spec::CacheSpec;
use crate::model::{CachePlace, ModelSpec};

/// The fraction of their blocks' memory that groups may waste as padding, if that reduces the number of groups. Each
/// group costs every sequence a block table, which the host copies in every step.
const MAX_PADDING: f64 = 0.1;

/// What keys and values are stored as.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KvType {
    pub(crate) floats: Dtype,
    /// If set, keys and values are stored as these integers instead of floats.
    pub(crate) integers: Option<KvIntegers>,
    /// Whether keys and values are stored in FP8 instead.
    pub(crate) is_fp8: bool,
}

impl KvType {
    /// The type that blocks are exported and imported in.
    pub(crate) fn exchanged(self) -> Self {
        let is_f16 = self.integers.is_some_and(KvIntegers::is_exchanged_as_f16);
        if is_f16 { Self { floats: Dtype::F16, integers: None, ..self } } else { self }
    }
}

impl fmt::Display for KvType {
    /// Workers compare this text before a KV transfer, so it must not change.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.integers {
            Some(integers) => write!(formatter, "{integers:?}"),
            None if self.is_fp8 => formatter.write_str("Fp8"),
            None => write!(formatter, "{:?}", self.floats),
        }
    }
}

/// Which layers are in which group.
#[derive(Debug)]
pub(crate) struct CacheLayout {
    groups: Vec<Group>,
    /// For each layer of the model, the layer whose cache it reads. Most layers read their own.
    owners: Vec<usize>,
    /// For each layer of the model, the number of elements in its recurrent state, or `None` if it is not recurrent.
    state_lens: Vec<Option<usize>>,
    /// For latent attention, the width of the latent.
    latent: Option<usize>,
}

#[derive(Debug)]
struct Group {
    kind: CacheKind,
    heads: Heads,
    /// Indices of the model's layers.
    layers: Vec<usize>,
}

impl CacheLayout {
    /// The layout of a model on a device. The device must have the model's required operations.
    pub(crate) fn new(model: &ModelSpec, device: &impl Device) -> Self {
        if device.supports(Operation::KvGroups) { Self::grouped(model) } else { Self::ungrouped(model) }
    }

    /// A layout with a single group that keeps every token. All layers must have the same heads.
    fn ungrouped(model: &ModelSpec) -> Self {
        let heads = model.first_cache().heads;
        let layers = model.kv_caches().map(|(index, _)| index).collect();
        Self::of_groups(model, vec![Group { kind: CacheKind::Full, heads, layers }])
    }

    /// A layout that groups the layers by kind. All groups have the same block size, so a kind with many layers is
    /// split into several groups.
    fn grouped(model: &ModelSpec) -> Self {
        let kinds = layers_by_kind(model);
        let block_width = choose_block_width(&kinds);
        let mut groups = Vec::new();
        for kind in &kinds {
            for layers in kind.layers.chunks(block_width / kind.layer_width()) {
                groups.push(Group { layers: layers.to_vec(), ..*kind });
            }
        }
        Self::of_groups(model, groups)
    }

    fn of_groups(model: &ModelSpec, groups: Vec<Group>) -> Self {
        let owners = model.layers.iter().enumerate().map(|(index, layer)| layer.shared_cache().unwrap_or(index));
        let state_lens = model.layers.iter().map(|layer| layer.mixer.state_len());
        Self { groups, owners: owners.collect(), state_lens: state_lens.collect(), latent: model.first_cache().latent }
    }

    /// The kind of each group.
    pub(crate) fn kinds(&self) -> Vec<CacheKind> {
        self.groups.iter().map(|group| group.kind).collect()
    }

    pub(crate) fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// For each layer of the model, where in the cache its data is stored.
    pub(crate) fn places(&self, kv: KvType) -> Vec<CachePlace> {
        let mut places = Vec::new();
        let mut state_offset = 0;
        for (kv_layer, state_len) in self.cache_layers().into_iter().zip(&self.state_lens) {
            places.push(CachePlace { kv_layer, is_fp8: kv.is_fp8, state_offset });
            state_offset += state_len.unwrap_or(0);
        }
        places
    }

    /// The layout of a pool with this many slots of recurrent state. `None` if no layer is recurrent.
    pub(crate) fn states(&self, slots: usize) -> Option<StateLayout> {
        let len = self.state_lens.iter().flatten().copied().reduce(usize::saturating_add)?;
        // A convolution of one tap has no state, but a slot cannot be empty.
        Some(StateLayout { slots, len: len.max(StateLayout::GRANULE) })
    }

    /// The type that the pool actually uses when `wanted` is requested. Latent attention has no 16-bit integer storage,
    /// so it uses f16, which holds the same numbers.
    pub(crate) fn kv_type(&self, wanted: KvType) -> KvType {
        if self.latent.is_some() { wanted.exchanged() } else { wanted }
    }

    /// For each layer of the model, the index of its KV layer in the device's pool.
    fn cache_layers(&self) -> Vec<usize> {
        let in_pool_order: Vec<usize> = self.groups.iter().flat_map(|group| &group.layers).copied().collect();
        let mut cache_layers = vec![0; self.owners.len()];
        for (cache_layer, model_layer) in in_pool_order.into_iter().enumerate() {
            cache_layers[model_layer] = cache_layer;
        }
        self.owners.iter().map(|&owner| cache_layers[owner]).collect()
    }

    /// The bytes of one block of the pool.
    pub(crate) fn block_bytes(
        &self,
        device: &impl Device,
        tokens_per_block: usize,
        kv: KvType,
    ) -> Result<usize, DeviceError> {
        Ok(device.group_block_bytes(&self.kv_groups(1, tokens_per_block, kv)?))
    }

    /// Allocates a pool of this many blocks.
    pub(crate) fn alloc<D: Device>(
        &self,
        device: &mut D,
        blocks: usize,
        tokens_per_block: usize,
        kv: KvType,
    ) -> Result<D::KvCache, DeviceError> {
        let groups = self.kv_groups(blocks, tokens_per_block, kv)?;
        if self.kinds() == [CacheKind::Full] && kv.integers.is_none() && !kv.is_fp8 && self.latent.is_none() {
            return device.alloc_kv(groups.layouts()[0]);
        }
        device.alloc_kv_groups(&groups)
    }

    /// Names the order of an exported block's bytes, given the name of the device's own order.
    pub(crate) fn export_order(&self, device_order: &str) -> String {
        if self.groups.len() == 1 {
            return device_order.into();
        }
        let sizes: Vec<_> = self.groups.iter().map(|group| group.layers.len().to_string()).collect();
        format!("{device_order}, in groups of {} layers", sizes.join("+"))
    }

    fn kv_groups(&self, blocks: usize, tokens_per_block: usize, kv: KvType) -> Result<KvGroups, DeviceError> {
        let layout = |group: &Group| KvLayout {
            layers: group.layers.len(),
            heads: group.heads,
            blocks,
            tokens_per_block,
            dtype: kv.floats,
        };
        let groups = KvGroups::new(self.groups.iter().map(layout).collect())?;
        groups.with_integers(kv.integers).with_fp8(kv.is_fp8)?.with_latent(self.latent)
    }
}

impl Group {
    /// The elements of one token's keys in one layer.
    fn layer_width(&self) -> usize {
        self.heads.kv * self.heads.dim
    }
}

/// One group for each distinct pair of window and heads, in the order that the model first has them.
fn layers_by_kind(model: &ModelSpec) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::new();
    for (index, CacheSpec { heads, window, .. }) in model.kv_caches() {
        // No token ever leaves a window that is as long as the model's context.
        let kind = window.filter(|&window| window < model.context).map_or(CacheKind::Full, CacheKind::SlidingWindow);
        match groups.iter_mut().find(|group| group.kind == kind && group.heads == heads) {
            Some(group) => group.layers.push(index),
            None => groups.push(Group { kind, heads, layers: vec![index] }),
        }
    }
    groups
}

/// Chooses the block width: how many key elements a block holds per token.
///
/// This is the widest block whose padding is within [`MAX_PADDING`], or else the one with the least padding.
fn choose_block_width(kinds: &[Group]) -> usize {
    let widest_layer = kinds.iter().map(Group::layer_width).fold(0, usize::max);
    let whole_layers = kinds.iter().flat_map(|kind| (1..=kind.layers.len()).map(|count| count * kind.layer_width()));
    let candidates = whole_layers.filter(|&width| width >= widest_layer);

    let needed: usize = kinds.iter().map(|kind| kind.layers.len() * kind.layer_width()).sum();
    let taken = |block_width: usize| -> usize {
        let groups = kinds.iter().map(|kind| kind.layers.len().div_ceil(block_width / kind.layer_width()));
        groups.sum::<usize>() * block_width
    };
    let allowed = needed as f64 * (1.0 + MAX_PADDING);
    let widest_allowed = candidates.clone().filter(|&width| taken(width) as f64 <= allowed).max();
    widest_allowed.or_else(|| candidates.min_by_key(|&width| taken(width))).unwrap_or(widest_layer)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Preset;

    /// A model with this window, and this many KV heads, in each layer.
    fn model(layers: impl IntoIterator<Item = (Option<usize>, usize)>) -> ModelSpec {
        let mut model = Preset::Llama8b.config().spec();
        let template = model.layers[0].clone();
        model.layers.clear();
        for (window, kv_heads) in layers {
            let attention = model.layers.push_mut(template.clone()).attention_mut().unwrap();
            attention.window = window;
            attention.heads.kv = kv_heads;
        }
        model
    }

    fn group_sizes(model: &ModelSpec) -> Vec<usize> {
        CacheLayout::grouped(model).groups.iter().map(|group| group.layers.len()).collect()
    }

    #[test]
    fn alternating_layers_are_two_groups() {
        let layout = CacheLayout::grouped(&Preset::GptOss20b.scaled_down(6, 1).spec());
        assert_eq!(layout.kinds(), [CacheKind::SlidingWindow(128), CacheKind::Full]);
        assert_eq!(layout.cache_layers(), [0, 3, 1, 4, 2, 5]);
        assert_eq!(layout.export_order("cpu-1"), "cpu-1, in groups of 3+3 layers");
    }

    #[test]
    fn layers_of_one_kind_are_one_group_with_the_devices_own_order() {
        for (window, kind) in
            [(None, CacheKind::Full), (Some(131_072), CacheKind::Full), (Some(99), CacheKind::SlidingWindow(99))]
        {
            let layout = CacheLayout::grouped(&model([(window, 8); 5]));
            assert_eq!(layout.kinds(), [kind]);
            assert_eq!(layout.export_order("cpu-1"), "cpu-1");
        }
    }

    #[test]
    fn uneven_kinds_are_split_into_groups_of_about_one_size() {
        let every_sixth_is_full = |layers: usize, sliding_heads, full_heads| {
            model((1..=layers).map(|nth| if nth % 6 == 0 { (None, full_heads) } else { (Some(1024), sliding_heads) }))
        };
        assert_eq!(group_sizes(&every_sixth_is_full(62, 16, 16)), [13, 13, 13, 13, 10]);
        // A full layer is a quarter as wide here, so one block holds more of those.
        assert_eq!(group_sizes(&every_sixth_is_full(24, 16, 4)), [2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 4]);
        // No width is within the limit on padding.
        assert_eq!(group_sizes(&model([(None, 1), (Some(8), 8)])), [1, 1]);
    }
}
