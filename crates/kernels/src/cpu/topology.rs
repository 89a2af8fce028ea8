//! The processor's cores: which hardware threads share one, and which NUMA node each is on.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;

/// The hardware threads of one core, by the operating system's numbers.
pub(crate) type Core = Vec<usize>;

/// How many threads the CPU kernels should have: one for each core that the process may use.
///
/// The hardware threads of a core share its multipliers and its caches, so a second one mostly adds waiting. A machine
/// with a single core still gets both, since there they do keep more reads in flight.
pub fn default_threads() -> NonZeroUsize {
    // This respects affinity masks and cgroup quotas.
    let allowed = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    match cores().len() {
        0 => allowed,
        cores => NonZeroUsize::new(cores.max(2)).map_or(allowed, |cores| cores.min(allowed)),
    }
}

/// The cores that this thread may run on, node by node. It is empty where the system does not say.
pub(crate) fn cores() -> Vec<Core> {
    group_into_cores(Path::new("/sys/devices/system/cpu"), &affinity::allowed()).unwrap_or_default()
}

/// One rank's cores. There are none if there are more ranks than cores.
pub(crate) fn share_of(cores: &[Core], rank: usize, ranks: usize) -> &[Core] {
    &cores[rank * cores.len() / ranks..][..cores.len() / ranks]
}

fn group_into_cores(sysfs: &Path, allowed: &[usize]) -> Option<Vec<Core>> {
    let mut cores = BTreeMap::<_, Core>::new();
    for &cpu in allowed {
        let folder = sysfs.join(format!("cpu{cpu}"));
        // A list such as `3,67` or `2-3`. Its first number names the core.
        let siblings = std::fs::read_to_string(folder.join("topology/thread_siblings_list")).ok()?;
        let first_sibling: usize = siblings.trim().split([',', '-']).next()?.parse().ok()?;
        cores.entry((node_of(&folder), first_sibling)).or_default().push(cpu);
    }
    Some(cores.into_values().collect())
}

/// A hardware thread's folder has a link named after its node, unless the kernel was built without NUMA.
fn node_of(folder: &Path) -> Option<usize> {
    let mut entries = std::fs::read_dir(folder).ok()?.flatten();
    entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

#[cfg(target_os = "linux")]
pub(crate) mod affinity {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    /// The hardware threads that this thread may run on.
    pub(crate) fn allowed() -> Vec<usize> {
        let Ok(set) = sched_getaffinity(None) else { return Vec::new() };
        (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
    }

    /// Keeps this thread on these hardware threads.
    pub(crate) fn pin(cpus: &[usize]) {
        let mut set = CpuSet::new();
        for &cpu in cpus {
            set.set(cpu);
        }
        // A sandbox may refuse this, and an unpinned thread computes the same.
        let _ = sched_setaffinity(None, &set);
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) mod affinity {
    pub(crate) fn allowed() -> Vec<usize> {
        Vec::new()
    }

    pub(crate) fn pin(_: &[usize]) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hardware_threads_are_grouped_into_cores_and_cores_by_node() {
        // Two sockets whose cores are numbered in turn, with the second thread of each core four further on.
        let sysfs = tempfile::tempdir().unwrap();
        for cpu in 0..8 {
            let folder = sysfs.path().join(format!("cpu{cpu}"));
            std::fs::create_dir_all(folder.join("topology")).unwrap();
            std::fs::create_dir(folder.join(format!("node{}", cpu % 2))).unwrap();
            let siblings = format!("{},{}\n", cpu % 4, cpu % 4 + 4);
            std::fs::write(folder.join("topology/thread_siblings_list"), siblings).unwrap();
        }
        let cores = |allowed: &[usize]| group_into_cores(sysfs.path(), allowed);
        assert_eq!(cores(&[0, 1, 2, 3, 4, 5, 6, 7]).unwrap(), [[0, 4], [2, 6], [1, 5], [3, 7]]);
        assert_eq!(share_of(&cores(&[0, 1, 2, 3]).unwrap(), 1, 2), [[1], [3]], "a rank has the cores of one node");
        assert_eq!(cores(&[1, 5, 6]).unwrap(), [vec![6], vec![1, 5]]);
        assert_eq!(cores(&[0, 8]), None);
    }
}
