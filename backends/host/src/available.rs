//! How much more memory this process can take.

use std::fs;
use std::path::Path;

/// The least that the machine and the process's control groups have left, counting caches as free.
pub fn memory_bytes() -> usize {
    under(Path::new("/"))
}

fn under(root: &Path) -> usize {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let machine = field(&read(&root.join("proc/meminfo")), "MemAvailable:");
    let mut least = machine.map_or(usize::MAX, |kibibytes| kibibytes.saturating_mul(1024));
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (mount, limit, used, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("", "memory.max", ["anon", "shmem"], group),
            [_, "memory", group] => {
                ("memory", "memory.limit_in_bytes", ["total_rss", "total_shmem"], group)
            }
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join("sys/fs/cgroup").join(mount).join(group);
            if let Ok(limit) = read(&folder.join(limit)).trim().parse::<usize>() {
                let counts = read(&folder.join("memory.stat"));
                let used = used.iter().filter_map(|name| field(&counts, name));
                least = least.min(used.fold(limit, usize::saturating_sub));
            }
        }
    }
    least
}

fn field(text: &str, name: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_counts() {
        let root = tempfile::tempdir().unwrap();
        let after = |files: &[(&str, &str)]| {
            for (name, text) in files {
                let path = root.path().join(name);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text).unwrap();
            }
            under(root.path())
        };
        assert_eq!(after(&[("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   8 kB\n")]), 8192);
        let version_2 = [
            ("proc/self/cgroup", "4:memory:/job\n0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon_thp 7\nanon 100\nfile 4000\nshmem 20\n"),
        ];
        assert_eq!(after(&version_2), 4880);
        let version_1 = [
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n"),
            ("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 300\ntotal_shmem 50\n"),
        ];
        assert_eq!(after(&version_1), 550);
    }
}
