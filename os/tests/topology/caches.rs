//! How the last-level caches are shared.

use std::fs;

use anyccl_os::HostTopology;
use tempfile::TempDir;

const MIB: usize = 1 << 20;
const CPUS: &str = "sys/devices/system/cpu";

/// Each CPU has a cache of its own, and a larger one that it shares with `sharers(cpu)`.
fn machine(cpus: usize, cache_mib: usize, sharers: impl Fn(usize) -> String) -> TempDir {
    let root = TempDir::new().unwrap();
    fs::create_dir_all(root.path().join(CPUS).join("cpufreq")).unwrap();
    for cpu in 0..cpus {
        let folder = root.path().join(format!("{CPUS}/cpu{cpu}"));
        fs::create_dir_all(folder.join("topology")).unwrap();
        for (index, mib, list) in [(2, 1, cpu.to_string()), (3, cache_mib, sharers(cpu))] {
            let cache = folder.join(format!("cache/index{index}"));
            fs::create_dir_all(&cache).unwrap();
            fs::write(cache.join("size"), format!("{}K\n", mib * 1024)).unwrap();
            fs::write(cache.join("shared_cpu_list"), list + "\n").unwrap();
        }
    }
    root
}

/// Each core has two threads, whose numbers are `cores` apart.
fn server(cores: usize, cores_per_cache: usize, cache_mib: usize) -> TempDir {
    machine(2 * cores, cache_mib, |cpu| {
        let first = cpu % cores / cores_per_cache * cores_per_cache;
        let last = first + cores_per_cache - 1;
        format!("{first}-{last},{}-{}", first + cores, last + cores)
    })
}

fn shares_in_mib<const N: usize>(root: &TempDir, ranks: [usize; N]) -> [f64; N] {
    let topology = HostTopology::read(root.path());
    ranks.map(|ranks| topology.cache_share(ranks) as f64 / MIB as f64)
}

#[test]
fn two_epyc_sockets_have_sixteen_caches() {
    let root = server(128, 8, 32);
    assert_eq!(HostTopology::read(root.path()).last_level_cache_bytes(), 32 * MIB);
    assert_eq!(shares_in_mib(&root, [1, 8, 16, 17, 128, 256]), [32., 32., 32., 16., 4., 2.]);
}

#[test]
fn two_xeon_sockets_have_two_caches() {
    let shares = shares_in_mib(&server(112, 56, 105), [1, 2, 3, 8, 112]);
    assert_eq!(shares, [105., 105., 52.5, 26.25, 1.875]);
}

#[test]
fn a_small_virtual_machine_divides_one_cache() {
    assert_eq!(shares_in_mib(&machine(2, 32, |_| "0-1".into()), [0, 1, 2, 8]), [32., 32., 16., 4.]);
    assert_eq!(shares_in_mib(&machine(2, 300, |_| "0-1".into()), [1, 2, 8]), [12., 6., 1.5]);
}

#[test]
fn a_hosts_cache_counts_once_when_each_virtual_cpu_is_shown_its_own() {
    assert_eq!(shares_in_mib(&machine(8, 36, |cpu| cpu.to_string()), [1, 8]), [36., 4.5]);
    assert_eq!(shares_in_mib(&machine(2, 300, |cpu| cpu.to_string()), [1, 2]), [12., 6.]);
}

#[test]
fn what_the_system_does_not_say_is_one_cache() {
    assert_eq!(shares_in_mib(&TempDir::new().unwrap(), [1, 4]), [32., 8.]);
    assert_eq!(shares_in_mib(&machine(4, 16, |_| "what?".into()), [1, 4]), [16., 4.]);

    let root = machine(4, 16, |cpu| cpu.to_string());
    let cpus = || (0..4).map(|cpu| root.path().join(format!("{CPUS}/cpu{cpu}")));
    cpus().for_each(|cpu| fs::remove_dir(cpu.join("topology")).unwrap());
    assert_eq!(shares_in_mib(&root, [1, 4]), [16., 16.]);
    cpus().for_each(|cpu| fs::remove_file(cpu.join("cache/index3/shared_cpu_list")).unwrap());
    assert_eq!(shares_in_mib(&root, [1, 4]), [16., 4.]);
    cpus().for_each(|cpu| fs::remove_dir_all(cpu.join("cache")).unwrap());
    assert_eq!(shares_in_mib(&root, [1, 4]), [32., 8.]);
}
