//! The queues that batches wait in: one for each tenant and model.

use crate::config::DEFAULT_TENANT;

/// Workers take the items of a queue's oldest batch first.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct BatchQueue {
    pub(crate) tenant: String,
    pub(crate) model: String,
    /// The value stored in the `batches.model` column.
    pub(super) name: String,
}

impl BatchQueue {
    /// A server on store format 1 runs every batch stored under its model's name as a Message Batch of the default
    /// tenant. So only such batches use the plain model name.
    pub(super) fn new(tenant: &str, model: &str, is_message_batch: bool) -> Self {
        let is_of_format_1 = is_message_batch && tenant == DEFAULT_TENANT;
        let name = if is_of_format_1 { model.into() } else { serde_json::json!([tenant, model]).to_string() };
        Self { tenant: tenant.into(), model: model.into(), name }
    }

    pub(super) fn named(name: String) -> Self {
        let (tenant, model) = serde_json::from_str(&name).unwrap_or_else(|_| (DEFAULT_TENANT.into(), name.clone()));
        Self { tenant, model, name }
    }
}
