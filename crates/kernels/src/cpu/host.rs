//! How much memory this process may still take.

use std::path::Path;

/// The least of what the machine and each enclosing cgroup have left. `None` off Linux.
pub fn memory_left() -> Option<usize> {
    memory_left_in(&|path| std::fs::read_to_string(path).ok())
}

fn memory_left_in(read: &dyn Fn(&Path) -> Option<String>) -> Option<usize> {
    let machine = field(&read(Path::new("/proc/meminfo"))?, "MemAvailable:")? * 1024;
    let memberships = read(Path::new("/proc/self/cgroup")).unwrap_or_default();
    let cgroups = memberships.lines().flat_map(|line| {
        // Page cache counts against a cgroup's limit but can be reclaimed, so only anonymous memory counts as used.
        let (root, limit, used, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", "anon", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss", group),
            _ => return Vec::new(),
        };
        let left = |group: &Path| {
            let folder = Path::new(root).join(group);
            let limit: usize = read(&folder.join(limit))?.trim().parse().ok()?;
            Some(limit.saturating_sub(field(&read(&folder.join("memory.stat"))?, used)?))
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(left).collect()
    });
    cgroups.chain([machine]).min()
}

fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? == name { words.next()?.parse().ok() } else { None }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left(files: &[(&str, &str)]) -> Option<usize> {
        let files = [files, &[("/proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   8 kB\n")]].concat();
        memory_left_in(&|path| files.iter().find(|file| Path::new(file.0) == path).map(|file| file.1.into()))
    }

    #[test]
    fn the_tightest_limit_wins() {
        assert_eq!(left(&[]), Some(8192));
        let v2 = [
            ("/proc/self/cgroup", "0::/pod/app\n"),
            ("/sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("/sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("/sys/fs/cgroup/pod/memory.stat", "file 3000\nanon_thp 7\nanon 1000\n"),
        ];
        assert_eq!(left(&v2), Some(4000));
        let v1 = [
            ("/proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/abc\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
            ("/sys/fs/cgroup/memory/memory.stat", "total_rss 500\n"),
        ];
        assert_eq!(left(&v1), Some(2500));
    }
}
