//! Kimi K2, which is DeepSeek-V3 under another name.

use super::{Family, deepseek_v3};

pub(super) const FAMILY: Family =
    Family { model_type: "kimi_k2", quant_methods: &[], spec: deepseek_v3::spec, gguf: None };
