//! Who a request is for.

use std::sync::Arc;

/// One of the parties that share an executor. Within a priority, those with waiting work get tokens in proportion to their weights.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tenant {
    /// Requests with the same tenant name share one fair share.
    pub name: Arc<str>,
    /// Finite, and above 0.
    pub weight: f32,
}

impl Tenant {
    /// The name of the tenant that a request is for unless it says otherwise.
    pub const DEFAULT_NAME: &str = "default";

    /// A tenant with this name and weight.
    pub fn new(name: impl Into<Arc<str>>, weight: f32) -> Self {
        Self { name: name.into(), weight }
    }
}

impl Default for Tenant {
    fn default() -> Self {
        Self::new(Self::DEFAULT_NAME, 1.0)
    }
}
