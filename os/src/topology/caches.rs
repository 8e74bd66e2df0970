//! What the system says about the machine's caches.

use std::path::Path;

use crate::files::{cpus_in, entries, read};

const FALLBACK_CACHE_BYTES: usize = 32 << 20;
/// A virtual machine is shown its host's whole cache, which others fill too. More than this for each
/// CPU gives that away.
const MOST_CREDIBLE_BYTES_PER_CPU: usize = 16 << 20;
/// About what a server has for each core.
const VIRTUAL_BYTES_PER_CPU: usize = 6 << 20;

/// The last-level caches.
#[derive(Clone, Debug)]
pub struct Caches {
    pub bytes: usize,
    /// How many of that size the machine can count on: at least one.
    pub count: usize,
}

impl Caches {
    pub fn read(root: &Path) -> Self {
        let (mut cpus, mut caches) = (0, Vec::<Cache>::new());
        for entry in entries(&root.join("sys/devices/system/cpu")) {
            let number = |name: &str| name.strip_prefix("cpu")?.parse().ok();
            let Some(cpu) = entry.file_name().to_str().and_then(number) else { continue };
            // One that is offline has none.
            cpus += usize::from(entry.path().join("topology").exists());
            if !caches.iter().any(|cache| cache.serves(cpu)) {
                caches.extend(Cache::largest_in(&entry.path().join("cache")));
            }
        }
        let sizes = caches.iter().map(|cache| cache.bytes);
        let Some(largest) = sizes.clone().max() else {
            return Self { bytes: FALLBACK_CACHE_BYTES, count: 1 };
        };
        let cache_bytes = credible_bytes(largest, cpus);
        // A hypervisor may show one cache as each virtual CPU's own.
        let total_bytes = credible_bytes(sizes.fold(0, usize::saturating_add), cpus);
        Self { bytes: cache_bytes, count: (total_bytes / cache_bytes).max(1) }
    }
}

struct Cache {
    bytes: usize,
    /// Where the system does not say, every CPU shares it.
    cpus: Option<Vec<usize>>,
}

impl Cache {
    fn largest_in(folder: &Path) -> Option<Self> {
        let (bytes, index) = entries(folder)
            .map(|entry| entry.path())
            .filter_map(|index| Some((parse_cache_size(&read(&index, "size")?)?, index)))
            .max()?;
        Some(Self { bytes, cpus: cpus_in(&index, "shared_cpu_list") })
    }

    fn serves(&self, cpu: usize) -> bool {
        self.cpus.as_ref().is_none_or(|cpus| cpus.contains(&cpu))
    }
}

fn credible_bytes(bytes: usize, cpus: usize) -> usize {
    let is_virtual = cpus > 0 && bytes / cpus > MOST_CREDIBLE_BYTES_PER_CPU;
    if is_virtual { cpus * VIRTUAL_BYTES_PER_CPU } else { bytes }
}

fn parse_cache_size(text: &str) -> Option<usize> {
    let kibibytes: usize = text.trim().strip_suffix('K')?.parse().ok()?;
    kibibytes.checked_mul(1024).filter(|&bytes| bytes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_size_is_a_positive_number_of_kibibytes() {
        assert_eq!(parse_cache_size("32768K\n"), Some(32 << 20));
        assert_eq!(parse_cache_size("0K\n"), None);
        assert_eq!(parse_cache_size(""), None);
    }

    #[test]
    fn a_virtual_machine_counts_on_only_its_share_of_a_large_cache() {
        assert_eq!(credible_bytes(300 << 20, 2), 12 << 20);
        assert_eq!(credible_bytes(300 << 20, 60), 300 << 20);
        assert_eq!(credible_bytes(36 << 20, 16), 36 << 20);
        assert_eq!(credible_bytes(32 << 20, 2), 32 << 20);
        assert_eq!(credible_bytes(300 << 20, 0), 300 << 20);
    }
}
