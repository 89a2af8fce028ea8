//! `cuda_graph_config`.

use serde::Deserialize;

/// The largest batch size that replays a CUDA graph. As in trtllm-serve, `null` turns graphs off and omitting the key
/// leaves them on.
#[derive(Deserialize)]
#[serde(from = "Option<CudaGraphConfig>")]
pub(super) struct MaxGraphBatch(pub(super) usize);

#[derive(Deserialize)]
struct CudaGraphConfig {
    max_batch_size: Option<usize>,
    batch_sizes: Option<Vec<usize>>,
}

impl Default for MaxGraphBatch {
    fn default() -> Self {
        Self(usize::MAX)
    }
}

impl From<Option<CudaGraphConfig>> for MaxGraphBatch {
    /// Hilt picks its own batch size buckets, so only the largest size is used. In trtllm-serve, 0 means the default.
    fn from(config: Option<CudaGraphConfig>) -> Self {
        let Some(config) = config else { return Self(0) };
        let sizes = config.batch_sizes.into_iter().flatten().chain(config.max_batch_size);
        sizes.filter(|&size| size > 0).max().map_or_else(Self::default, Self)
    }
}
