//! What the operating system says about this machine.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::sync::OnceLock;

const FALLBACK_CACHE_BYTES: usize = 32 << 20;
/// A virtual machine is shown its host's whole cache, which other guests fill too. More than this for
/// each CPU gives that away.
const MOST_CREDIBLE_BYTES_PER_CPU: usize = 16 << 20;
/// About what a server has for each core.
const GUEST_BYTES_PER_CPU: usize = 6 << 20;

/// How much of the CPU's largest cache this machine can count on, or 32 MiB where the system does not
/// say.
pub fn last_level_cache_bytes() -> usize {
    static BYTES: OnceLock<usize> = OnceLock::new();
    *BYTES.get_or_init(|| {
        largest_cache_bytes().map_or(FALLBACK_CACHE_BYTES, |bytes| credible_bytes(bytes, cpus()))
    })
}

fn credible_bytes(bytes: usize, cpus: usize) -> usize {
    let is_shared_with_guests = cpus > 0 && bytes / cpus > MOST_CREDIBLE_BYTES_PER_CPU;
    if is_shared_with_guests { cpus * GUEST_BYTES_PER_CPU } else { bytes }
}

/// All the machine's CPUs, whichever this process may use, or 0 where the system does not say.
fn cpus() -> usize {
    let entries = fs::read_dir("/sys/devices/system/cpu").into_iter().flatten().flatten();
    entries.filter(|entry| entry.path().join("topology").exists()).count()
}

fn largest_cache_bytes() -> Option<usize> {
    fs::read_dir("/sys/devices/system/cpu/cpu0/cache")
        .ok()?
        .filter_map(|cache| fs::read_to_string(cache.ok()?.path().join("size")).ok())
        .filter_map(|size| parse_cache_size(&size))
        .max()
}

fn parse_cache_size(text: &str) -> Option<usize> {
    let kibibytes: usize = text.trim().strip_suffix('K')?.parse().ok()?;
    kibibytes.checked_mul(1024).filter(|&bytes| bytes > 0)
}

/// The CPU's product name, or its architecture where the kernel gives none, as on most Arm CPUs.
pub fn cpu_model() -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    parse_cpu_model(&cpuinfo)
        .map_or_else(|| format!("{} CPU", std::env::consts::ARCH), String::from)
}

fn parse_cpu_model(cpuinfo: &str) -> Option<&str> {
    let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == "model name").map(|(_, model)| model.trim())
}

/// Names the running kernel, so all its processes agree, in containers too.
pub fn uuid() -> [u8; 16] {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let id = u128::from_str_radix(&boot_id.trim().replace('-', ""), 16).unwrap_or_else(|_| {
        let mut hasher = DefaultHasher::new();
        hasher.write(rustix::system::uname().nodename().to_bytes());
        hasher.finish().into()
    });
    id.to_be_bytes()
}

/// The size of main memory.
pub fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram.saturating_mul(system.mem_unit.into())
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
    fn a_guest_counts_on_only_its_share_of_a_large_cache() {
        assert_eq!(credible_bytes(300 << 20, 2), 12 << 20);
        assert_eq!(credible_bytes(300 << 20, 60), 300 << 20);
        assert_eq!(credible_bytes(36 << 20, 16), 36 << 20);
        assert_eq!(credible_bytes(32 << 20, 2), 32 << 20);
        assert_eq!(credible_bytes(300 << 20, 0), 300 << 20);
    }

    #[test]
    fn the_model_is_the_name_and_not_the_number() {
        assert_eq!(parse_cpu_model("model\t\t: 1\nmodel name\t: AMD EPYC\n"), Some("AMD EPYC"));
        assert_eq!(parse_cpu_model("processor\t: 0\nCPU part\t: 0xd0c\n"), None);
    }
}
