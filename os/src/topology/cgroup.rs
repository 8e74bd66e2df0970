//! A container's limits on CPUs, in both versions of cgroups.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use crate::files::{cpus_in, read};

/// A limit on the CPU time of some processes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuQuota {
    /// In thousandths of a CPU.
    pub millicpus: u32,
    /// Equal for the processes of one machine that share it, whatever their namespaces.
    pub group: u64,
}

impl CpuQuota {
    /// How many threads can spin without being throttled.
    pub fn whole_cpus(self) -> usize {
        self.millicpus as usize / 1000
    }
}

/// The process's cpuset and its quota.
pub fn limits(root: &Path) -> (Option<Vec<usize>>, Option<CpuQuota>) {
    let [groups, mounts] =
        ["cgroup", "mountinfo"].map(|it| read(&root.join("proc/self"), it).unwrap_or_default());
    let folders = |controller| folders(root, &groups, &mounts, controller).unwrap_or_default();
    let cpuset = |folder: &PathBuf| {
        ["cpuset.cpus.effective", "cpuset.effective_cpus"].iter().find_map(|it| cpus_in(folder, it))
    };
    // Of equal ones, the outermost has the most to share it.
    let quotas = folders("cpu").into_iter().rev().filter_map(|folder| quota_in(&folder));
    (folders("cpuset").iter().find_map(cpuset), quotas.min_by_key(|quota| quota.millicpus))
}

/// The folder of the process's group, and then those of the groups around it that it can see.
fn folders(root: &Path, groups: &str, mounts: &str, controller: &str) -> Option<Vec<PathBuf>> {
    let lists = |list: &str, name| list.split(',').any(|it| it == name);
    // A line is `ID:CONTROLLERS:PATH`, and names no controller in version 2.
    let group_with = |name| {
        let mut lines = groups.lines().filter_map(|it| it.split_once(':')?.1.split_once(':'));
        lines.find(|(list, _)| lists(list, name)).map(|(_, path)| Path::new(path))
    };
    let in_version_1 = group_with(controller);
    let group = in_version_1.or_else(|| group_with(""))?;
    mounts.lines().find_map(|line| {
        let (mount, source) = line.split_once(" - ")?;
        let is_right = match source.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup", _, options] => in_version_1.is_some() && lists(options, controller),
            ["cgroup2", ..] => in_version_1.is_none(),
            _ => false,
        };
        let mut paths = mount.split(' ').skip(3).filter(|_| is_right);
        // A container's mount shows only its own group and those within.
        let (inner, top) = (group.strip_prefix(paths.next()?).ok()?, paths.next()?);
        let is_within = !inner.components().any(|it| it == Component::ParentDir);
        let top = root.join(top.trim_start_matches('/'));
        is_within.then(|| inner.ancestors().map(|it| top.join(it)).collect())
    })
}

/// With no limit, the time is `max` or -1.
fn quota_in(folder: &Path) -> Option<CpuQuota> {
    let version_1 =
        || Some([read(folder, "cpu.cfs_quota_us")?, read(folder, "cpu.cfs_period_us")?].join(" "));
    let text = read(folder, "cpu.max").or_else(version_1)?;
    let (time, period) = text.split_once(' ')?;
    let share = time.parse::<u64>().ok()?.checked_mul(1000)?.checked_div(period.parse().ok()?)?;
    Some(CpuQuota { millicpus: share.try_into().ok()?, group: folder.metadata().ok()?.ino() })
}
