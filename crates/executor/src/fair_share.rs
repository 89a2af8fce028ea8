//! Weighted fair queuing between tenants, for generation and for pooling.
//!
//! Each tenant has an account at each priority level. The account counts the tokens computed for the tenant, divided by
//! its weight, and the account with the lowest count goes first. This is the virtual token counter of Sheng et al.,
//! "Fairness in Serving Large Language Models" (2024).
//!
//! An idle tenant cannot build up credit. While it has no work waiting, its count is kept level with those of the
//! tenants that do.

use std::collections::HashMap;
use std::hash::Hash;

use crate::Tenant;

/// Identifies an account. It is valid for as long as the account has a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AccountId(usize);

impl AccountId {
    /// Its place in a list that has [`FairShares::len`] entries.
    pub(crate) fn index(self) -> usize {
        self.0
    }
}

struct Account<Level> {
    tenant: Tenant,
    level: Level,
    /// Tokens, divided by the tenant's weight.
    service: f64,
    requests: usize,
    /// Whether it had work waiting at the last [`FairShares::update`].
    was_backlogged: bool,
}

/// The accounts of one queue. Tenants compete only within a `Level`.
pub(crate) struct FairShares<Level> {
    /// An account that is closed leaves a gap, so that the others keep their ids.
    accounts: Vec<Option<Account<Level>>>,
    has_several_tenants: bool,
}

impl<Level: Copy + Eq + Hash> FairShares<Level> {
    pub(crate) fn new() -> Self {
        Self { accounts: Vec::new(), has_several_tenants: false }
    }

    /// Adds a request to its tenant's account. The newest request's weight holds for the whole account.
    pub(crate) fn join(&mut self, tenant: &Tenant, level: Level) -> AccountId {
        self.has_several_tenants |= self.accounts.iter().flatten().any(|account| account.tenant.name != tenant.name);
        let is_own = |account: &Account<Level>| account.level == level && account.tenant.name == tenant.name;
        let own = self.accounts.iter().position(|slot| slot.as_ref().is_some_and(is_own));
        let index = own.or_else(|| self.accounts.iter().position(Option::is_none)).unwrap_or(self.accounts.len());
        if index == self.accounts.len() {
            self.accounts.push(None);
        }
        let new = || Account { tenant: tenant.clone(), level, service: 0.0, requests: 0, was_backlogged: false };
        let account = self.accounts[index].get_or_insert_with(new);
        account.tenant.weight = tenant.weight;
        account.requests += 1;
        AccountId(index)
    }

    /// Takes out a request that has ended.
    pub(crate) fn leave(&mut self, id: AccountId) {
        let account = self.account_mut(id);
        account.requests -= 1;
        account.was_backlogged &= account.requests > 0;
    }

    pub(crate) fn charge(&mut self, id: AccountId, tokens: usize) {
        self.account_mut(id).service = self.service_after(id, tokens);
    }

    /// The account's service count after `tokens` more tokens. The lowest is served first.
    pub(crate) fn service_after(&self, id: AccountId, tokens: usize) -> f64 {
        let account = self.account(id);
        account.service + tokens as f64 / f64::from(account.tenant.weight)
    }

    pub(crate) fn level(&self, id: AccountId) -> Level {
        self.account(id).level
    }

    pub(crate) fn requests(&self, id: AccountId) -> usize {
        self.account(id).requests
    }

    /// Whether several tenants are competing. If not, the queue's own order applies.
    pub(crate) fn has_several_tenants(&self) -> bool {
        self.has_several_tenants
    }

    /// An exclusive upper bound on the accounts' indices.
    pub(crate) fn len(&self) -> usize {
        self.accounts.len()
    }

    /// Brings the accounts up to date before a step is planned. `is_backlogged` says whether an account has work waiting, given its
    /// number of requests.
    pub(crate) fn update(&mut self, is_backlogged: impl Fn(AccountId, usize) -> bool) {
        // For each level, the least service among the accounts that have had work waiting since the last step.
        let mut floors: HashMap<Level, f64> = HashMap::new();
        for (index, slot) in self.accounts.iter_mut().enumerate() {
            let Some(account) = slot else { continue };
            let has_backlog = is_backlogged(AccountId(index), account.requests);
            if account.was_backlogged && has_backlog {
                let floor = floors.entry(account.level).or_insert(account.service);
                *floor = floor.min(account.service);
            }
            account.was_backlogged = has_backlog;
        }
        for slot in &mut self.accounts {
            let Some(account) = slot else { continue };
            let floor = floors.get(&account.level).copied();
            // Service received while no tenant was waiting delayed nobody, so it is forgotten.
            account.service = floor.map_or(0.0, |floor| account.service.max(floor));
            // An account with more service than the floor stays open. Otherwise a tenant could reset its count by
            // sending one request at a time.
            let is_ahead = floor.is_some_and(|floor| account.service > floor);
            if account.requests == 0 && !is_ahead {
                *slot = None;
            }
        }
        while self.accounts.pop_if(|slot| slot.is_none()).is_some() {}
        let mut names = self.accounts.iter().flatten().map(|account| &account.tenant.name);
        self.has_several_tenants = names.next().is_some_and(|first| names.any(|other| other != first));
    }

    fn account(&self, id: AccountId) -> &Account<Level> {
        self.accounts[id.0].as_ref().expect("an account stays open while it has a request")
    }

    fn account_mut(&mut self, id: AccountId) -> &mut Account<Level> {
        self.accounts[id.0].as_mut().expect("an account stays open while it has a request")
    }
}
