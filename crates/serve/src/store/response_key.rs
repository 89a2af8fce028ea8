//! How a response is known in the store.

use super::key;
use super::transaction::Param;
use crate::config::DEFAULT_TENANT;
use crate::tenants::Tenant;

/// A response's id with its tenant's name in front, unless that is the default tenant.
///
/// A client can choose its response's id, so each tenant needs ids of its own. No id has a slash, so none can reach another's.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct ResponseKey {
    pub(super) stored: String,
    /// As the client gave it, for errors.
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
