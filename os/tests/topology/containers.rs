//! The limits of cgroups.

use crate::tree::{Tree, cpus, place};

const VERSION_2: &str = "31 25 0:27 / /sys/fs/cgroup ro,nosuid shared:9 - cgroup2 cgroup rw";

/// A large machine, of whose network a container sees only a `veth`.
fn container(groups: &str, mounts: &str) -> Tree {
    let tree = Tree::new(&["0-63", "64-127"]);
    tree.virtual_interface("eth0");
    let mounts = format!("25 1 0:50 / / rw - overlay overlay rw\n{mounts}");
    tree.write("proc/self", &[("cgroup", groups), ("mountinfo", &mounts)]);
    tree
}

#[test]
fn a_small_container_has_the_threads_of_its_quota() {
    let tree = container("0::/", VERSION_2);
    let files = [("cpu.max", "450000 100000"), ("cpuset.cpus.effective", "64-71,80")];
    tree.write("sys/fs/cgroup", &files);
    let (host, all) = (tree.read(), Vec::from_iter(0..128));
    assert_eq!(host.cpuset(), Some(&cpus(&[64..72, 80..81])[..]));
    assert_eq!([1, 2, 4, 8].map(|ranks| host.threads_per_rank(&all, ranks)), [4, 2, 1, 1]);
    assert_eq!(host.threads_per_rank(&[0, 1, 64, 65], 1), 2);
    let placement = place(&host, None, &all, 3);
    assert_eq!((placement.node, placement.nics.len(), placement.own()), (Some(1), 0, &[][..]));
}

#[test]
fn the_tightest_of_nested_quotas_counts() {
    let tree = container("0::/pod/a", VERSION_2);
    let quota = |group: &str, limits: [&str; 2]| {
        tree.write("proc/self", &[("cgroup", &format!("0::/pod/{group}"))]);
        tree.write("sys/fs/cgroup/pod", &[("cpu.max", limits[0])]);
        tree.write(&format!("sys/fs/cgroup/pod/{group}"), &[("cpu.max", limits[1])]);
        tree.read().quota()
    };
    let [a, b] = ["a", "b"].map(|it| quota(it, ["100000 50000", "300000 100000"]).unwrap());
    assert_eq!((a.millicpus, a.group), (2000, b.group));
    let [a, b] = ["a", "b"].map(|it| quota(it, ["max 100000", "50000 100000"]).unwrap());
    assert!(a.millicpus == 500 && a.group != b.group);
    assert_eq!([quota("a", ["max 100000"; 2]), quota("a", ["1 0", "-1"])], [None; 2]);
}

#[test]
fn version_1_has_a_mount_for_each_controller() {
    let groups = "5:cpuset:/docker/f00\n4:cpu,cpuacct:/docker/f00\n0::/";
    let mounts = "40 36 0:35 /docker/f00 /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset
41 36 0:36 /docker/f00 /sys/fs/cgroup/cpu,cpuacct ro master:7 - cgroup cgroup rw,cpu,cpuacct
42 36 0:37 / /sys/fs/cgroup/unified ro - cgroup2 cgroup2 rw";
    let tree = container(groups, mounts);
    tree.write("sys/fs/cgroup/cpuset", &[("cpuset.effective_cpus", "0-5")]);
    let threads = |quota| {
        let files = [("cpu.cfs_quota_us", quota), ("cpu.cfs_period_us", "100000")];
        tree.write("sys/fs/cgroup/cpu,cpuacct", &files);
        tree.read().threads_per_rank(&Vec::from_iter(0..128), 1)
    };
    assert_eq!(["200000", "-1", "1000"].map(threads), [2, 6, 1]);
}
