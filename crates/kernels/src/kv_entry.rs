//! The parts of a KV pool that are exported and imported.

/// One block of a KV pool, or one slot of its recurrent states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvEntry {
    /// A block of a pool whose layers are all in one group.
    Block(u32),
    /// A block that holds the layers of one of several groups.
    GroupBlock {
        /// The index of the group.
        group: usize,
        /// The block.
        block: u32,
    },
    /// A slot of the pool of states.
    State(u32),
}
