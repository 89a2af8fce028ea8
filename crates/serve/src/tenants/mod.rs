//! Tenants, the teams that share a server: which tenant a key belongs to, and what that tenant may do.
//!
//! | Part | Job |
//! |---|---|
//! | `tenant` | One tenant's settings, and what it is using now |
//! | `rate_limit` | Its requests and tokens for each minute |

mod rate_limit;
mod tenant;

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock};

pub(crate) use self::rate_limit::{Allowance, RateLimited};
pub(crate) use self::tenant::Tenant;
use crate::config::{DEFAULT_TENANT, KeyDigest, TenantSettings};

/// The active tenants. A request keeps the [`Tenant`] that it started with, so a reload does not affect requests in
/// flight.
pub(crate) struct Tenants(RwLock<TenantSet>);

#[derive(Default)]
struct TenantSet {
    by_name: HashMap<String, Arc<Tenant>>,
    by_key: HashMap<KeyDigest, Arc<Tenant>>,
    needs_key: bool,
}

impl Tenants {
    /// If `listed` is `None`, authentication is off and every client is the default tenant.
    pub(crate) fn new(listed: Option<&[TenantSettings]>) -> Self {
        let nobody = TenantSet::default();
        let set = match listed {
            Some(listed) => nobody.replaced_by(listed),
            None => TenantSet { needs_key: false, ..nobody.replaced_by(&[TenantSettings::unlimited()]) },
        };
        Self(RwLock::new(set))
    }

    /// Replaces the active tenants. A tenant that remains keeps its current usage against its limits.
    pub(crate) fn replace(&self, listed: &[TenantSettings]) {
        let mut set = self.0.write().unwrap_or_else(PoisonError::into_inner);
        *set = set.replaced_by(listed);
    }

    pub(crate) fn needs_key(&self) -> bool {
        self.read(|set| set.needs_key)
    }

    /// The tenant of the first key that belongs to one.
    pub(crate) fn authenticate(&self, mut keys: impl Iterator<Item = KeyDigest>) -> Option<Arc<Tenant>> {
        self.read(|set| match set.needs_key {
            true => keys.find_map(|key| set.by_key.get(&key).cloned()),
            false => set.by_name.get(DEFAULT_TENANT).cloned(),
        })
    }

    /// The tenant of this name, if it is in force.
    pub(crate) fn listed(&self, name: &str) -> Option<Arc<Tenant>> {
        self.read(|set| set.by_name.get(name).cloned())
    }

    /// The tenant to run stored work for. The default tenant always resolves, so that work stored before tenants were
    /// configured still finishes.
    pub(crate) fn owner(&self, name: &str) -> Option<Arc<Tenant>> {
        self.listed(name).or_else(|| (name == DEFAULT_TENANT).then(Tenant::unlimited))
    }

    fn read<T>(&self, read: impl FnOnce(&TenantSet) -> T) -> T {
        read(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }
}

impl TenantSet {
    fn replaced_by(&self, listed: &[TenantSettings]) -> Self {
        let total_weight: f64 = listed.iter().map(|settings| f64::from(settings.weight)).sum();
        let mut set = Self { needs_key: true, ..Self::default() };
        for settings in listed {
            let share = f64::from(settings.weight) / total_weight;
            let before = self.by_name.get(&settings.name).map(Arc::as_ref);
            let tenant = Arc::new(Tenant::new(settings.clone(), share, before));
            set.by_key.extend(settings.keys.iter().map(|&key| (key, Arc::clone(&tenant))));
            set.by_name.insert(settings.name.clone(), tenant);
        }
        set
    }
}
