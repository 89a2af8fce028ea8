//! The operations that a device need not have.

use std::fmt;

use crate::DeviceError;

/// An operation that a [`Device`](crate::Device) need not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// [`Device::alloc_kv_groups`](crate::Device::alloc_kv_groups),
    /// [`Device::export_group_block`](crate::Device::export_group_block), and attention over such a pool. Without it,
    /// sliding-window layers keep the KV of every token, and all the layers of a model must have the same heads.
    KvGroups,
    /// [`Device::load_encoded_matrix`](crate::Device::load_encoded_matrix), and every operation on such a matrix.
    /// Without it, quantized checkpoints are refused.
    EncodedWeights,
    /// [`Device::alloc_kv_groups`](crate::Device::alloc_kv_groups) for a pool with
    /// [`KvGroups::integers`](crate::KvGroups::integers), and attention over it.
    IntegerKv,
    /// [`Device::share`](crate::Device::share). Without it, draft models are refused.
    Share,
    /// [`Device::set_activation`](crate::Device::set_activation) with
    /// [`Activation::GeGlu`](crate::Activation::GeGlu).
    GeGlu,
    /// [`Device::set_router`](crate::Device::set_router).
    Router,
    /// [`Device::norm_segments`](crate::Device::norm_segments) and [`Device::add_norm`](crate::Device::add_norm).
    SegmentNorms,
    /// [`Device::scale`](crate::Device::scale), [`Device::clear`](crate::Device::clear) and
    /// [`Device::apply_gate`](crate::Device::apply_gate).
    Elementwise,
    /// [`Device::rope_and_store`](crate::Device::rope_and_store) with angles that are narrower than a head.
    PartialRotary,
    /// [`Device::long_rope_angles`](crate::Device::long_rope_angles).
    LongRope,
    /// [`Device::scale_queries`](crate::Device::scale_queries).
    QueryScaling,
    /// [`Device::rope_queries`](crate::Device::rope_queries), and
    /// [`Device::attention`](crate::Device::attention) on a buffer that has only queries.
    SharedKv,
    /// [`Device::submit_softcapped`](crate::Device::submit_softcapped).
    Softcap,
    /// Attention heads of up to 512 elements. Checks try heads above 128 only on a device that has this. No model
    /// requires it, since a device refuses heads that are too wide for it when the KV pool is allocated.
    WideHeads,
    /// [`Device::alloc_states`](crate::Device::alloc_states), [`Device::begin_states`](crate::Device::begin_states),
    /// [`Device::export_state`](crate::Device::export_state), [`Device::import_state`](crate::Device::import_state) and
    /// [`Device::convolve`](crate::Device::convolve). Every recurrent layer needs these.
    RecurrentState,
    /// [`Device::recur`](crate::Device::recur) and [`Device::gated_norm`](crate::Device::gated_norm).
    Recurrence,
    /// [`Device::sigmoid_gate`](crate::Device::sigmoid_gate).
    SigmoidGate,
    /// [`Device::relu_squared`](crate::Device::relu_squared) and
    /// [`Device::set_relu_squared`](crate::Device::set_relu_squared).
    ReluSquared,
    /// [`Device::alloc_kv_groups`](crate::Device::alloc_kv_groups) for a pool with
    /// [`KvGroups::latent`](crate::KvGroups::latent), [`Device::store_latent`](crate::Device::store_latent),
    /// [`Device::latent_attention`](crate::Device::latent_attention),
    /// [`Device::load_head_matrix`](crate::Device::load_head_matrix) and
    /// [`Device::linear_by_head`](crate::Device::linear_by_head).
    LatentAttention,
    /// [`Device::gather_rows`](crate::Device::gather_rows), [`Device::copy_columns`](crate::Device::copy_columns),
    /// [`Device::submit_with_tokens`](crate::Device::submit_with_tokens), and
    /// [`Device::submit`](crate::Device::submit) with fewer logits than [`StepLimits::vocab`](crate::StepLimits::vocab).
    /// Up to four steps may then be in flight, and [`Input::Picked`](crate::Input::Picked) passes over any that has no
    /// picks. Without it, draft heads are refused.
    DraftHead,
    /// [`Device::alloc_kv_groups`](crate::Device::alloc_kv_groups) for a pool with
    /// [`KvGroups::is_fp8`](crate::KvGroups::is_fp8), [`Device::set_kv_scales`](crate::Device::set_kv_scales), and attention
    /// over such a pool.
    Fp8Kv,
    /// [`Device::launch_forward`](crate::Device::launch_forward) and
    /// [`Device::replace_select`](crate::Device::replace_select). Without it, a step that has a request with penalties
    /// or a grammar is read before the next one begins.
    DeferredPicks,
    /// [`Device::add_table_rows`](crate::Device::add_table_rows), [`Device::layer_norm`](crate::Device::layer_norm),
    /// [`Device::gelu`](crate::Device::gelu) and [`Device::bidirectional_attention`](crate::Device::bidirectional_attention).
    /// Without it, encoders are refused.
    Encoder,
    /// [`Device::pool_rows`](crate::Device::pool_rows). Without it, embedding models and rerankers are refused.
    Pooling,
    /// [`Device::reserve_adapters`](crate::Device::reserve_adapters), [`Device::load_adapter`](crate::Device::load_adapter),
    /// [`Device::begin_adapters`](crate::Device::begin_adapters) and [`Device::adapted_linear`](crate::Device::adapted_linear).
    /// Without it, LoRA is refused.
    Adapters,
    /// [`Device::write_rows`](crate::Device::write_rows), [`Device::copy_rows`](crate::Device::copy_rows),
    /// [`Device::clamp`](crate::Device::clamp), [`Device::gelu_tanh`](crate::Device::gelu_tanh),
    /// [`Device::axial_rope_angles`](crate::Device::axial_rope_angles), [`Device::begin_images`](crate::Device::begin_images),
    /// [`Device::image_attention`](crate::Device::image_attention) and
    /// [`Device::bidirectional_attention_of_part`](crate::Device::bidirectional_attention_of_part). Without it, a model takes only text.
    Vision,
    /// [`Device::connect`](crate::Device::connect), [`Device::set_table_share`](crate::Device::set_table_share),
    /// [`Device::group_expert_share`](crate::Device::group_expert_share), [`Device::all_reduce`](crate::Device::all_reduce) and
    /// [`Device::norm_across_ranks`](crate::Device::norm_across_ranks). Without it, a model runs on one device.
    Collectives,
}

impl Operation {
    /// The error for a device that lacks this operation. `device` is the device's description.
    pub(crate) fn missing_from(self, device: &str) -> DeviceError {
        DeviceError::Unsupported(format!("the device `{device}` lacks {self}"))
    }

    /// Panics because the device lacks this operation. It is the default body of operations within a step, which cannot
    /// return an error.
    pub(crate) fn was_not_checked(self, device: &str) -> ! {
        panic!("{}", self.missing_from(device))
    }
}

impl fmt::Display for Operation {
    /// Writes the name of the method that a device must implement.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::KvGroups => "`Device::alloc_kv_groups`",
            Self::EncodedWeights => "`Device::load_encoded_matrix`",
            Self::IntegerKv => "a KV pool of integers from `Device::alloc_kv_groups`",
            Self::Fp8Kv => "a KV pool in FP8 from `Device::alloc_kv_groups`",
            Self::Share => "`Device::share`",
            Self::GeGlu => "GeGLU from `Device::set_activation`",
            Self::Router => "`Device::set_router`",
            Self::SegmentNorms => "`Device::norm_segments` and `Device::add_norm`",
            Self::Elementwise => "`Device::scale`, `Device::clear` and `Device::apply_gate`",
            Self::PartialRotary => "partial rotation in `Device::rope_and_store`",
            Self::LongRope => "`Device::long_rope_angles`",
            Self::QueryScaling => "`Device::scale_queries`",
            Self::SharedKv => "`Device::rope_queries`",
            Self::Softcap => "`Device::submit_softcapped`",
            Self::WideHeads => "attention heads of up to 512 elements",
            Self::RecurrentState => "`Device::alloc_states` and `Device::convolve`",
            Self::Recurrence => "`Device::recur` and `Device::gated_norm`",
            Self::SigmoidGate => "`Device::sigmoid_gate`",
            Self::ReluSquared => "`Device::relu_squared` and `Device::set_relu_squared`",
            Self::LatentAttention => "`Device::latent_attention`",
            Self::DraftHead => "`Device::gather_rows`, `Device::copy_columns` and `Device::submit_with_tokens`",
            Self::Encoder => "`Device::bidirectional_attention` and `Device::layer_norm`",
            Self::Pooling => "`Device::pool_rows`",
            Self::Adapters => "`Device::adapted_linear`",
            Self::Vision => "`Device::write_rows` and `Device::image_attention`",
            Self::Collectives => "`Device::connect` and `Device::all_reduce`",
            Self::DeferredPicks => "`Device::replace_select`",
        })
    }
}
