//! Dividing the allowed CPUs among ranks.

use std::collections::BTreeMap;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Each rank's CPUs, or `None` if they cannot be shared out fairly.
pub fn shares(ranks: usize) -> Option<Vec<CpuSet>> {
    let allowed = sched_getaffinity(None).ok()?;
    let mut cores: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        cores.entry(physical_core(cpu)).or_default().push(cpu);
    }
    let shares = divide(&cores.into_values().collect::<Vec<_>>(), ranks)?;
    Some(shares.iter().map(|share| cpu_set(share)).collect())
}

/// Binds the calling thread, and so those that it starts. It only makes a system call.
pub fn bind(cpus: &CpuSet) {
    // A sandbox may forbid binding, and an unbound rank still works.
    let _ = sched_setaffinity(None, cpus);
}

fn cpu_set(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    set
}

/// The package that `cpu` is in, and the first CPU of its core.
fn physical_core(cpu: usize) -> (usize, usize) {
    let first_number = |name: &str| {
        let text = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}"));
        text.ok()?.split([',', '-', '\n']).next()?.parse().ok()
    };
    let package = first_number("physical_package_id").unwrap_or(0);
    (package, first_number("thread_siblings_list").unwrap_or(cpu))
}

/// Gives out whole cores while there are enough, then their threads, and only then shares those.
fn divide(cores: &[Vec<usize>], ranks: usize) -> Option<Vec<Vec<usize>>> {
    if ranks <= cores.len() {
        return Some(split_evenly(cores, ranks).map(<[_]>::concat).collect());
    }
    let cpus = cores.concat();
    if ranks > cpus.len() {
        // Ranks that yield as they wait keep every CPU busy, so the kernel is slow to even them out.
        let sharers = ranks.is_multiple_of(cpus.len()).then(|| ranks / cpus.len())?;
        return Some((0..ranks).map(|rank| vec![cpus[rank / sharers]]).collect());
    }
    let mut tenants = vec![1; cores.len()];
    for _ in cores.len()..ranks {
        let with_room = (0..cores.len()).filter(|&core| tenants[core] < cores[core].len());
        let emptiest = with_room.min_by_key(|&core| tenants[core])?;
        tenants[emptiest] += 1;
    }
    let shares = cores.iter().zip(tenants).flat_map(|(cpus, ranks)| split_evenly(cpus, ranks));
    Some(shares.map(<[_]>::to_vec).collect())
}

fn split_evenly<T>(items: &[T], parts: usize) -> impl Iterator<Item = &[T]> {
    let boundary = move |part| part * items.len() / parts;
    (0..parts).map(move |part| &items[boundary(part)..boundary(part + 1)])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_three_cores(ranks: usize) -> Option<Vec<Vec<usize>>> {
        divide(&[vec![0, 3], vec![1], vec![2, 5]], ranks)
    }

    #[test]
    fn ranks_get_whole_cores_while_there_are_enough() {
        assert_eq!(on_three_cores(1).unwrap(), [[0, 3, 1, 2, 5]]);
        assert_eq!(on_three_cores(2).unwrap(), [vec![0, 3], vec![1, 2, 5]]);
        assert_eq!(on_three_cores(3).unwrap(), [vec![0, 3], vec![1], vec![2, 5]]);
    }

    #[test]
    fn further_ranks_split_cores_until_no_thread_is_left() {
        assert_eq!(on_three_cores(4).unwrap(), [vec![0], vec![3], vec![1], vec![2, 5]]);
        assert_eq!(on_three_cores(5).unwrap(), [[0], [3], [1], [2], [5]]);
    }

    #[test]
    fn neighbours_share_a_thread_only_if_every_thread_gets_as_many() {
        assert_eq!(on_three_cores(6), None);
        assert_eq!(on_three_cores(10).unwrap().concat(), [0, 0, 3, 3, 1, 1, 2, 2, 5, 5]);
    }
}
