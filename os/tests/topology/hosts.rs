//! The NICs, the node and the threads of each rank.

use anyccl_os::{Distance, HostTopology, Nic, RankSite};

use crate::tree::{Tree, cpus, names, place};

const ACTIVE: &str = "4: ACTIVE";

/// Two sockets of 56 cores. Each GPU shares a PCIe switch with a NIC of 400 Gb/s. The GPUs' addresses,
/// the NICs' names and the ranks are all in different orders. There are also NICs for storage and management.
fn eight_rails() -> (HostTopology, Vec<String>, Tree) {
    let tree = Tree::new(&["0-55,112-167", "56-111,168-223", ""]);
    let rail = |(nth, bus): (usize, u8)| {
        let (node, at) = (nth as i32 / 4, |offset: u8| format!("{:02x}", bus + offset));
        let switch = format!("{0}/{0}:01.0/{1}:00.0", at(0), at(1));
        let nic = tree.nic(&format!("{switch}/{}:00.0/{}:00.0", at(2), at(3)), node);
        nic.rdma(&format!("mlx5_{}", 7 - nth), ACTIVE, "400 Gb/sec (4X NDR)");
        nic.interface(&format!("ib{nth}"), "up", "400000");
        nic.interface(&format!("ib{nth}.8001"), "up", "400000");
        tree.gpu(&format!("{switch}/{}:02.0/{}:00.0", at(2), at(6)), node)
    };
    let buses = [0x3d, 0x15, 0x4c, 0x5b, 0x97, 0xd8, 0xbd, 0xcb];
    let gpus = buses.into_iter().enumerate().map(rail).collect();
    tree.nic("15/15:02.0/20:00.0", 0).interface("eno1", "up", "1000");
    tree.nic("15/15:02.0/20:00.1", 0).interface("eno2", "down", "-1");
    tree.nic("80/80:01.0/82:00.0", 1).rdma("mlx5_8", ACTIVE, "200 Gb/sec (4X HDR)");
    tree.nic("80/80:01.0/82:00.1", 1).rdma("mlx5_9", "1: DOWN", "10 Gb/sec (4X SDR)");
    tree.virtual_interface("docker0");
    (tree.read(), gpus, tree)
}

#[test]
fn each_of_eight_gpus_takes_the_nic_on_its_switch() {
    let ((host, gpus, _tree), all) = (eight_rails(), Vec::from_iter(0..224));
    assert_eq!((host.nodes().len(), host.nics().len()), (2, 10));
    for (nth, gpu) in gpus.iter().enumerate() {
        let (placement, node) = (place(&host, Some(&gpu.to_uppercase()), &all, 0), nth as u32 / 4);
        let [nic] = placement.own() else { panic!("{placement:?}") };
        assert_eq!(nic.rdma_device, Some(format!("mlx5_{}", 7 - nth)));
        assert_eq!(nic.interface, Some(format!("ib{nth}")));
        assert!(nic.carries(&format!("ib{nth}.8001")) && !nic.carries(&format!("ib{nth}0")));
        assert_eq!(nic.bytes_per_second, Some(50_000_000_000));
        assert_eq!([placement.node, host.node_of(gpu), nic.node()], [Some(node); 3]);
        assert_eq!(placement.distance, Some(Distance::Switch(3)));
        assert!(placement.nics[..4].iter().all(|it| it.node() == Some(node)));
        assert_eq!(names(&placement.nics[8..]), "mlx5_8 eno1");
        assert_eq!(placement.capacity(|_| true), Some((8, 50_000_000_000)));
        assert_eq!(host.narrow(&all, node).as_ref(), Some(&host.nodes()[nth / 4].cpus));
    }
    assert_eq!(host.threads_per_rank(&all, 8), 28);
}

#[test]
fn the_librarys_threads_stay_within_the_programs_affinity() {
    let (host, _, _tree) = eight_rails();
    assert_eq!(host.narrow(&[54, 55, 56, 57], 1), Some(vec![56, 57]));
    for affinity in [&[0, 1, 2][..], &[54, 55, 56], &[56, 57], &[]] {
        assert_eq!(host.narrow(affinity, 1), None);
    }
}

#[test]
fn gpus_share_out_the_nics_that_the_user_leaves_them() {
    let (host, gpus, _tree) = eight_rails();
    let is_wanted = &|nic: &Nic| ["ib0", "ib1"].iter().any(|name| nic.carries(name));
    let own = |gpu: &String| {
        let site = RankSite { device: Some(gpu), affinity: &[], local_rank: 0, is_wanted };
        host.place(&site).own()[0].interface.clone().unwrap()
    };
    let expected = ["ib0", "ib1", "ib1", "ib0", "ib1", "ib0", "ib1", "ib0"];
    assert_eq!(gpus.iter().map(own).collect::<Vec<_>>(), expected);
}

#[test]
fn cpu_ranks_take_their_nodes_nics_in_turn() {
    let (host, _, _tree) = eight_rails();
    let nodes = [cpus(&[0..56, 112..168]), cpus(&[56..112, 168..224])];
    for node_of in [|rank| rank / 8, |rank| rank % 2] as [fn(usize) -> usize; 2] {
        let mut users = [0; 8];
        for rank in 0..16 {
            let placement = place(&host, None, &nodes[node_of(rank)], rank);
            assert_eq!(
                [placement.node, placement.own()[0].node()],
                [Some(node_of(rank) as u32); 2]
            );
            users[names(placement.own())[5..].parse::<usize>().unwrap()] += 1;
        }
        assert_eq!(users, [2; 8]);
    }
    // So does one that may run anywhere, with a device that the machine does not show.
    let unbound = (0..8).map(|rank| place(&host, Some("e3e3:01:00.0"), &nodes.concat(), rank));
    let mut taken: Vec<_> = unbound.map(|it| (it.node, names(it.own()))).collect();
    taken.sort();
    assert_eq!(taken, (0..8).map(|nth| (None, format!("mlx5_{nth}"))).collect::<Vec<_>>());
}

/// As a p4d.24xlarge: the hypervisor shows no switches, but a root bus for each pair of GPUs and its EFA.
/// An EFA has no interface. The ENA beside it does, and does not say its speed.
#[test]
fn pairs_of_gpus_share_an_efa() {
    let (tree, mut gpus) = (Tree::new(&["0-23,48-71", "24-47,72-95"]), Vec::new());
    for (nth, bus) in [0x10, 0x20, 0x90, 0xa0].into_iter().enumerate() {
        let (node, at) = (nth as i32 / 2, |slot| format!("{bus:x}/{bus:x}:{slot}.0"));
        tree.nic(&at("00"), node).interface(&format!("ens{nth}"), "up", "-1");
        tree.nic(&at("1b"), node).rdma(&format!("rdmap{bus}s27"), ACTIVE, "100 Gb/sec (4X EDR)");
        gpus.extend(["1c", "1d"].map(|slot| tree.gpu(&at(slot), node)));
    }
    let (host, all) = (tree.read(), Vec::from_iter(0..96));
    for (nth, gpu) in gpus.iter().enumerate() {
        let placement = place(&host, Some(gpu), &all, 0);
        assert_eq!(names(placement.own()), format!("rdmap{}s27", [16, 32, 144, 160][nth / 2]));
        let for_tcp = placement.nics.iter().find_map(|nic| nic.interface.clone());
        assert_eq!(for_tcp, Some(format!("ens{}", nth / 2)));
        assert_eq!(placement.node, Some(nth as u32 / 4));
        assert_eq!(placement.distance, Some(Distance::HostBridge));
        assert_eq!(placement.capacity(|it| it.rdma_device.is_some()), Some((4, 12_500_000_000)));
        assert_eq!(placement.capacity(|it| it.interface.is_some()), None);
    }
    assert_eq!(host.threads_per_rank(&all, 8), 12);
}

#[test]
fn gpus_that_are_equally_near_share_out_the_nics() {
    let shares = |gpus: usize, nics: usize| {
        let tree = Tree::new(&["0-15"]);
        for nth in 0..nics {
            let nic = tree.nic(&format!("00/00:0{nth}.0"), -1);
            nic.interface(&format!("hsn{nth}"), "up", "200000");
            nic.class("cxi", &format!("cxi{nth}"), &[]);
        }
        let gpus = Vec::from_iter((0..gpus).map(|nth| tree.gpu(&format!("00/00:1{nth}.0"), -1)));
        let host = tree.read();
        Vec::from_iter(gpus.iter().map(|gpu| names(place(&host, Some(gpu), &[0], 0).own())))
    };
    assert_eq!(shares(4, 2), ["cxi0", "cxi0", "cxi1", "cxi1"]);
    assert_eq!(shares(2, 5), ["cxi0 cxi1", "cxi2 cxi3 cxi4"]);
    assert_eq!(shares(2, 0), ["", ""]);
}

#[test]
fn a_bonds_members_go_by_its_name() {
    let tree = Tree::new(&["0-3"]);
    for nth in 0..2 {
        let nic = tree.nic(&format!("00/00:03.{nth}"), 0);
        let folder = nic.interface(&format!("eth{nth}"), "up", "25000");
        std::os::unix::fs::symlink("../../virtual/net/bond0", folder.join("master")).unwrap();
    }
    tree.virtual_interface("bond0");
    assert_eq!(names(tree.read().nics()), "bond0 bond0");
}

#[test]
fn what_is_garbled_says_nothing() {
    let tree = Tree::new(&["0-99999999999", "x", "3-1"]);
    tree.nic("00/00:01.0", -1).interface("eth0", "unknown", "4294967295");
    tree.nic("00/00:02.0", -1).rdma("mlx5_0", ACTIVE, "NaN Gb/sec");
    tree.write("proc/self", &[("cgroup", "0:\n::\n"), ("mountinfo", " - \n - cgroup2")]);
    let host = tree.read();
    let placement = place(&host, None, &[0, 1], usize::MAX);
    assert_eq!((placement.node, placement.capacity(|_| true)), (None, None));
    assert_eq!((names(&placement.nics), host.quota()), ("mlx5_0 eth0".into(), None));
}
