//! Which LoRA adapter is in each of the device's slots.

use hilt_kernels::DeviceError;

/// An adapter stays in its slot until another adapter needs the slot. The least recently used is evicted first.
pub(super) struct AdapterSlots {
    slots: Vec<Slot>,
    /// Counts uses, and so serves as a clock.
    uses: u64,
}

#[derive(Clone, Default)]
struct Slot {
    digest: Option<[u8; 32]>,
    used_at: u64,
}

impl AdapterSlots {
    pub(super) fn new(count: usize) -> Self {
        Self { slots: vec![Slot::default(); count], uses: 0 }
    }

    /// Returns the slot of the adapter with this digest. If the adapter is not resident, calls `load` with a slot to
    /// load it into.
    ///
    /// A step never has more adapters than there are slots, so the adapters of one step cannot evict each other.
    pub(super) fn acquire(
        &mut self,
        digest: [u8; 32],
        load: impl FnOnce(usize) -> Result<(), DeviceError>,
    ) -> Result<usize, DeviceError> {
        let index = match self.slots.iter().position(|slot| slot.digest == Some(digest)) {
            Some(index) => index,
            None => {
                let by_age = (0..self.slots.len()).min_by_key(|&index| self.slots[index].used_at);
                let oldest = by_age.expect("an engine that takes adapters has a slot");
                self.slots[oldest] = Slot::default();
                load(oldest)?;
                oldest
            }
        };
        self.uses += 1;
        self.slots[index] = Slot { digest: Some(digest), used_at: self.uses };
        Ok(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_adapter_gives_way_and_a_failed_load_leaves_its_slot_empty() {
        let mut slots = AdapterSlots::new(2);
        let mut acquire = |adapter: u8, works: bool| {
            let mut was_loaded = false;
            let slot = slots.acquire([adapter; 32], |_| {
                was_loaded = true;
                if works { Ok(()) } else { Err(DeviceError::Fault("no memory".into())) }
            });
            (slot.ok(), was_loaded)
        };
        assert_eq!(
            [1, 2, 1, 3].map(|adapter| acquire(adapter, true)),
            [(Some(0), true), (Some(1), true), (Some(0), false), (Some(1), true)]
        );
        assert_eq!(acquire(4, false), (None, true));
        assert_eq!([3, 1].map(|adapter| acquire(adapter, true)), [(Some(1), false), (Some(0), true)]);
    }
}
