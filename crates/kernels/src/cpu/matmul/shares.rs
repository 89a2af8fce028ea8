//! Divides a matrix product into tasks.
//!
//! Each thread's share of the tasks is the same range of panels, whatever the rows and for every expert. So a thread keeps
//! reading the weights that it loaded, which are on its NUMA node.

/// The neighbouring panels in a task that reads them one after another.
const MAX_TASK_PANELS: usize = 4;

pub(super) struct Shares {
    panels: usize,
    blocks: usize,
    /// How many panels a tile reads side by side.
    streams: usize,
    /// Shares begin at multiples of this many panels.
    granule: usize,
    shares: usize,
    /// How many tasks a share has for each block of rows.
    cuts_per_share: usize,
}

/// A task's panels: `count` of them, `stride` apart.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    pub(super) first: usize,
    pub(super) stride: usize,
    pub(super) count: usize,
}

impl Shares {
    pub(super) fn new(panels: usize, blocks: usize, streams: usize, threads: usize) -> Self {
        // Reading panels side by side is faster, but giving every thread some panels matters more.
        let granule = if panels >= MAX_TASK_PANELS * threads { 2 } else { 1 };
        let shares = threads.min(panels);
        let largest_share = panels.div_ceil(granule).div_ceil(shares) * granule;
        let cuts_per_share = largest_share.div_ceil(if streams > 1 { streams } else { MAX_TASK_PANELS });
        Self { panels, blocks, streams, granule, shares, cuts_per_share }
    }

    pub(super) fn tasks(&self) -> usize {
        self.shares * self.blocks * self.cuts_per_share
    }

    /// A task's block of rows, and its panels. The last task of a small share may have none.
    ///
    /// Within a share, a block of rows stays in cache while all the panels pass. Panels that are read side by side come
    /// from distant parts of the share, so that the next task continues each stream where this one stops. Such long
    /// streams get up to a fifth more bandwidth than short ones.
    pub(super) fn task(&self, index: usize) -> (usize, Panels) {
        let share = index / (self.blocks * self.cuts_per_share);
        let block = index / self.cuts_per_share % self.blocks;
        let cut = index % self.cuts_per_share;
        let bound =
            |share: usize| (self.panels.div_ceil(self.granule) * share / self.shares * self.granule).min(self.panels);
        let (start, end) = (bound(share), bound(share + 1));
        let panels = if self.streams > 1 {
            let stride = (end - start).div_ceil(self.streams);
            let count = if cut < stride { (end - start - cut).div_ceil(stride) } else { 0 };
            Panels { first: start + cut, stride, count }
        } else {
            let first = end.min(start + cut * MAX_TASK_PANELS);
            Panels { first, stride: 1, count: MAX_TASK_PANELS.min(end - first) }
        };
        (block, panels)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_cover_the_product_once_and_every_thread_has_some() {
        for (threads, blocks, streams) in
            [(1, 1, 1), (2, 3, 4), (3, 1, 2), (2, 1, 3), (64, 3, 1), (64, 1, 2), (64, 1, 4)]
        {
            for panels in 1..600 {
                let shares = Shares::new(panels, blocks, streams, threads);
                let mut visits = vec![vec![0; panels]; blocks];
                let mut tasks_with_work = 0;
                for (block, Panels { first, stride, count }) in (0..shares.tasks()).map(|index| shares.task(index)) {
                    assert!(count <= MAX_TASK_PANELS);
                    (0..count).for_each(|nth| visits[block][first + nth * stride] += 1);
                    tasks_with_work += usize::from(count > 0);
                }
                assert_eq!(visits, vec![vec![1; panels]; blocks]);
                assert!(tasks_with_work >= threads.min(panels));
            }
        }
    }
}
