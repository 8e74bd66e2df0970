"""Ranks on several hosts, started by hand."""

import os
import re
import shutil
import signal
import time
import unittest

from cluster import Cluster, report_of, shell

MIB = 1 << 20
BENCH = "bench -b 16 -e 1M -f 256 --iters 2 -w 1 --json"
# The first row is quick, and the others keep the links busy for minutes.
LONG_BENCH = "bench -b 8 -e 128M -f 8 --iters 500"
# Hosts of 3, 1, 2 and 1 ranks, none of them consecutive. The first has two vendors.
UNEVEN = [0, 1, 2, 0, 3, 2, 0]
VENDORS = "cuda,xpu,xpu,cuda,host,xpu,xpu"
# A software provider stands in for a card.
NETWORKS = {"tcp": {}, "ofi": {"ANYCCL_TRANSPORT": "ofi", "FI_PROVIDER": "net"}}

AS_RDMA = {
    "LD_LIBRARY_PATH": f"{os.environ['CLUSTER_PEERS']}/strict:{os.environ['LD_LIBRARY_PATH']}",
    "FI_PROVIDER": "tcp",
    "STRICT_INTERFACE": "eth0",
}


class Keys(unittest.TestCase):
    def test_hosts_with_homes_of_their_own_are_told_how_to_share_the_key(self):
        with Cluster(2) as cluster:
            home = cluster.folder / "another home"
            home.mkdir()
            first, second = cluster.start_ranks([0, 1], BENCH, last={"HOME": str(home)})
            self.assertIn("copy the key file", second.wait(60).errors)
            first.end()
            shutil.copy(cluster.folder / ".anyccl_secret", home)
            ranks = cluster.start_ranks([0, 1], BENCH, last={"HOME": str(home)})
            self.assertEqual(report_of(ranks)["ranks"], 2)


class Conformance(unittest.TestCase):
    def passes(self, *flags, **settings):
        with Cluster(4) as cluster:
            words = f"conformance --backends {VENDORS} --json {' '.join(flags)}"
            report = report_of(cluster.start_ranks(UNEVEN, words, **settings))
        print(f"{report['passed']} passed, {report['skipped']} skipped", end=" ", flush=True)
        self.assertEqual(report["backends"], VENDORS.split(","))
        self.assertEqual(report["failed"], 0)
        self.assertEqual([it for it in report["skips"] if not it["name"].startswith("hal/")], [])

    def test_over_tcp(self):
        self.passes()

    def test_over_libfabric(self):
        self.passes(**NETWORKS["ofi"])

    def test_over_shared_memory_and_a_provider_that_acts_as_hardware(self):
        self.passes("--filter", "/mixed/", **AS_RDMA)


class Auto(unittest.TestCase):
    def chosen(self, settings, odd_one=None):
        with Cluster(2) as cluster:
            ranks = cluster.start_ranks([0, 0, 1], BENCH, last=odd_one, **settings)
            return report_of(ranks)["transports"]

    def test_it_takes_libfabric_only_if_every_rank_has_rdma(self):
        self.assertEqual(self.chosen(AS_RDMA), ["shm", "ofi"])
        self.assertEqual(self.chosen({"FI_PROVIDER": "tcp"}), ["shm", "tcp"])
        self.assertEqual(self.chosen(AS_RDMA, {"FI_PROVIDER": "nonesuch"}), ["shm", "tcp"])


class CutLink(unittest.TestCase):
    def test_each_side_blames_the_other(self):
        hosts = [0, 1, 0, 2, 1]
        for name, settings in NETWORKS.items():
            with self.subTest(name), Cluster(3) as cluster:
                ranks = cluster.start_ranks(hosts, LONG_BENCH, ANYCCL_TIMEOUT="6", **settings)
                ranks[0].wait_until_it_prints("f32")
                cluster.cut(1)
                start = time.monotonic()
                ended = [rank.wait(60) for rank in ranks]
                print(f"{name}: {time.monotonic() - start:.1f} s", end=" ", flush=True)
                for host, rank in zip(hosts, ended, strict=True):
                    self.assertEqual(rank.status, 1, rank)
                    message = rank.errors.splitlines()[-1]
                    # This is said ahead of the timeout, whose own message is another.
                    self.assertIn("cannot be reached: the host has not answered for 3s", message)
                    blamed = [hosts[int(it)] for it in re.findall(r"rank (\d+)", message)]
                    self.assertEqual({it == 1 for it in blamed}, {host != 1}, message)

    def test_a_stopped_rank_is_no_cut_link(self):
        with Cluster(2) as cluster:
            ranks = cluster.start_ranks([0, 1], LONG_BENCH, ANYCCL_TIMEOUT="4")
            ranks[0].wait_until_it_prints("f32")
            ranks[1].child.send_signal(signal.SIGSTOP)
            self.assertIn("rank 1 does not answer: stopped, or cut off", ranks[0].wait(60).errors)


class StartUp(unittest.TestCase):
    def test_hosts_with_one_name_are_told_apart_over_ipv6(self):
        for name, settings in NETWORKS.items():
            with self.subTest(name), Cluster(2, ipv6=True) as cluster:
                report = report_of(cluster.start_ranks([0, 0, 1], BENCH, **settings))
                self.assertEqual(report["transports"], ["ofi"] if settings else ["shm", "tcp"])

    def test_addresses_that_lead_nowhere_are_passed_over(self):
        with Cluster(3) as cluster:
            for host in range(3):
                # Every host has the first address. The second is offered before the right one.
                for name, address in ("docker0", "172.17.0.1/16"), ("ib0", f"10.9.0.{host + 1}/24"):
                    add_dead_end(cluster, host, name, address)
            rendezvous = f"file://{cluster.folder}/rendezvous"
            report = report_of(cluster.start_ranks([0, 1, 2], BENCH, ANYCCL_RENDEZVOUS=rendezvous))
            self.assertEqual(report["wrong"], 0)

    def test_a_failure_lists_what_was_tried(self):
        with Cluster(2) as cluster:
            for host in range(2):
                add_dead_end(cluster, host, "ib0", f"10.9.0.{host + 1}/24")
                add_dead_end(cluster, host, "ib1", f"10.8.{host}.1/24")
            ranks = cluster.start_ranks([0, 1], BENCH, ANYCCL_IFNAME="ib", ANYCCL_TIMEOUT="4")
            for peer, rank in zip([1, 0], ranks, strict=True):
                ended = rank.wait(60)
                self.assertEqual(ended.status, 1, ended)
                tried = rf"10\.9\.0\.{peer + 1}:\d+: .*; 10\.8\.{peer}\.1:\d+: Network is unreach"
                self.assertRegex(ended.errors, f"rank {peer} cannot be reached: {tried}")

    def test_addresses_that_refuse_are_listed_too(self):
        with Cluster(2) as cluster:
            for host in range(2):
                # Each address that one offers leads the other to itself.
                add_dead_end(cluster, host, "docker0", "172.17.0.1/16")
                add_dead_end(cluster, host, "net0", f"10.9.{host}.1/24")
                cluster.on(host, f"ip route add local 10.9.{1 - host}.1 dev lo")
            ranks = cluster.start_ranks([0, 1], BENCH, ANYCCL_IFNAME="net,docker")
            refused = r"cannot be reached: 10\.9\.\d\.1:\d+: Connection refused.*; 172\.17\.0\.1"
            for rank in ranks:
                self.assertRegex(rank.wait(60).errors, refused)


class Traffic(unittest.TestCase):
    def test_an_all_reduce_crosses_the_network_once_each_way(self):
        with Cluster(2) as cluster:
            words = "bench -b 16M -e 16M --iters 1 -w 0 --json"
            report_of(cluster.start_ranks([0, 1, 0, 1, 0], words))
            # Out of place and in place, each timed once and checked once.
            payload = 4 * 16 * MIB
            for host in range(2):
                self.assertAlmostEqual(cluster.bytes_sent(host) / payload, 1, delta=0.1)


class Striping(unittest.TestCase):
    def shares(self, cluster, words="bench -b 16M -e 16M --iters 1 -w 0 --json", **settings):
        """For each host, each link's share of the bytes that it has sent."""
        self.assertEqual(report_of(cluster.start_ranks([0, 1], words, **settings))["wrong"], 0)
        sent = [[cluster.bytes_sent(host, it) for it in range(cluster.links)] for host in range(2)]
        return [[it / sum(each) for it in each] for each in sent]

    def test_large_messages_take_every_link(self):
        for ipv6, encrypt in (False, "auto"), (True, "0"):
            with self.subTest(encrypt), Cluster(2, ipv6, links=4) as cluster:
                for link in range(4):
                    cluster.shape("100mbit", link)
                for shares in self.shares(cluster, ANYCCL_ENCRYPT=encrypt):
                    self.assertGreater(min(shares), 0.02, shares)

    def test_small_messages_keep_to_one(self):
        with Cluster(2, links=2) as cluster:
            for shares in self.shares(cluster, "bench -b 16K -e 16K --iters 300 --json"):
                self.assertGreater(max(shares), 0.99, shares)

    def test_links_that_lead_nowhere_are_left_out(self):
        with Cluster(2, links=4) as cluster:
            cluster.cut(1, link=1)
            # This one passes only short packets.
            shell("ip link set port1-3 mtu 600")
            for host in range(2):
                add_dead_end(cluster, host, "docker0", "172.17.0.1/16")
                cluster.on(host, "ip link set eth3 gso_max_segs 1")
            cluster.shape("200mbit", 0)
            cluster.shape("200mbit", 2)
            for first, _, third, _ in self.shares(cluster):
                self.assertGreater(min(first, third), 0.02)


def add_dead_end(cluster, host, name, address):
    cluster.on(
        host,
        f"""ip link add {name} up type veth peer name {name}-end
            ip link set {name}-end up
            ip address add {address} dev {name}""",
    )
    while "state UP" not in cluster.on(host, f"ip link show {name}"):
        time.sleep(0.02)
