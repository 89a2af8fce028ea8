//! An LRU cache with a capacity in bytes.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

pub(super) struct Lru<K, T> {
    capacity: u64,
    used: u64,
    entries: HashMap<K, Entry<T>>,
    /// By when they were last used. The first is evicted first.
    order: BTreeMap<u64, K>,
    /// Counts uses, and so serves as a clock.
    uses: u64,
}

struct Entry<T> {
    value: T,
    bytes: u64,
    used_at: u64,
}

impl<K: Copy + Eq + Hash, T> Lru<K, T> {
    pub(super) fn new(capacity: u64) -> Self {
        Self { capacity, used: 0, entries: HashMap::new(), order: BTreeMap::new(), uses: 0 }
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.used
    }

    /// Whether an entry of this size could ever be kept.
    pub(super) fn can_hold(&self, bytes: u64) -> bool {
        bytes <= self.capacity
    }

    pub(super) fn get(&self, key: K) -> Option<&T> {
        self.entries.get(&key).map(|entry| &entry.value)
    }

    /// Makes an entry the most recently used. False if there is none.
    pub(super) fn touch(&mut self, key: K) -> bool {
        let Some(entry) = self.entries.get_mut(&key) else { return false };
        self.order.remove(&entry.used_at);
        self.uses += 1;
        entry.used_at = self.uses;
        self.order.insert(self.uses, key);
        true
    }

    /// Adds an entry, and gives the keys of those that were evicted to make room.
    pub(super) fn insert(&mut self, key: K, value: T, bytes: u64) -> Vec<K> {
        self.remove(key);
        self.entries.insert(key, Entry { value, bytes, used_at: 0 });
        self.used += bytes;
        self.touch(key);
        let mut evicted = Vec::new();
        while self.used > self.capacity
            && let Some((_, &oldest)) = self.order.first_key_value()
        {
            self.remove(oldest);
            evicted.push(oldest);
        }
        evicted
    }

    pub(super) fn remove(&mut self, key: K) {
        if let Some(entry) = self.entries.remove(&key) {
            self.order.remove(&entry.used_at);
            self.used -= entry.bytes;
        }
    }
}
