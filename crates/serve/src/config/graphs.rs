//! `cuda_graph_config`.

use serde::Deserialize;

/// The most sequences in a step that replays a graph. As upstream, `null` turns graphs off, and no key leaves them on.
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
    /// Hilt has buckets of its own, so only the largest size counts. Upstream writes 0 for its default.
    fn from(config: Option<CudaGraphConfig>) -> Self {
        let Some(config) = config else { return Self(0) };
        let sizes = config.batch_sizes.into_iter().flatten().chain(config.max_batch_size);
        sizes.filter(|&size| size > 0).max().map_or_else(Self::default, Self)
    }
}
