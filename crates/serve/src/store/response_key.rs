//! How a response is known in the store.

use super::key;
use super::transaction::Param;
use crate::config::DEFAULT_TENANT;
use crate::tenants::Tenant;

/// A response's id, prefixed with its tenant's name unless that is the default tenant.
///
/// Clients can choose response ids, so each tenant needs its own namespace. Ids cannot contain a slash, so one tenant
/// cannot form another's key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct ResponseKey {
    pub(super) stored: String,
    /// The id as the client gave it, for error messages.
    pub(super) id: String,
}

impl ResponseKey {
    pub(crate) fn new(tenant: &Tenant, id: &str) -> Self {
        let stored = if tenant.is_default() { key(id).into() } else { format!("{}/{}", tenant.name(), key(id)) };
        Self { stored, id: id.into() }
    }

    pub(super) fn from_stored(stored: String) -> Self {
        Self { id: stored.rsplit('/').next().unwrap_or_default().into(), stored }
    }

    pub(crate) fn tenant(&self) -> &str {
        self.stored.split_once('/').map_or(DEFAULT_TENANT, |(tenant, _)| tenant)
    }
}

impl<'a> From<&'a ResponseKey> for Param<'a> {
    fn from(key: &'a ResponseKey) -> Self {
        Self::from(&key.stored)
    }
}
