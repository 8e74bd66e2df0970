"""What `auto` makes of RDMA providers that are played by tests/fabric/strict.c."""

import json
import unittest

from cluster import Cluster
from test_network import AS_RDMA, BENCH, add_dead_end

TCP, OFI = ["shm", "tcp"], ["shm", "ofi"]
FALLS_BACK = "using TCP in place of libfabric"
STAYS_ON_HOST = "using host memory in place of device memory"
ON_GPUS = {"ANYCCL_BACKEND": "cuda", "STRICT_PROVIDER": "efa"}
SMALL_BENCH = "bench -b 16 -e 256K -f 128 --iters 1 -w 0 --json"


class Case(unittest.TestCase):
    def setUp(self):
        self.cluster = self.enterContext(Cluster(3))

    def start(self, hosts, words, last, settings):
        ranks = self.cluster.start_ranks(hosts, words, last=last, **(AS_RDMA | settings))
        return [rank.wait(120) for rank in ranks]

    def works(self, hosts=(0, 0, 1), words=BENCH, last=None, **settings):
        """Gives the transports of a job whose results are right, and all that it has said."""
        ended = self.start(hosts, words, last, settings)
        said = [line for rank in ended for line in rank.errors.splitlines()]
        self.assertEqual([rank.status for rank in ended], [0] * len(hosts), said)
        report = json.loads(ended[0].output)
        self.assertEqual(report["wrong"], 0)
        return report["transports"], said

    def warns_once(self, outcome, transports, warning):
        self.assertEqual(outcome[0], transports)
        self.assertEqual(len(outcome[1]), 1, outcome[1])
        self.assertRegex(outcome[1][0], warning)


class StartUp(Case):
    def test_each_provider_gets_what_it_demands(self):
        for provider in "verbs", "efa", "cxi", "psm3":
            with self.subTest(provider):
                self.assertEqual(self.works(STRICT_PROVIDER=provider), (OFI, []))

    def test_a_provider_that_opens_and_then_fails_gives_way_to_tcp(self):
        for fault, reason in [
            ({"STRICT_FAULT": "enable"}, r"on rank \d, libfabric's fi_enable failed"),
            ({"STRICT_FAULT": "refuse"}, "failed a test between .* fi_tsend failed"),
            ({"STRICT_FAULT": "corrupt"}, "failed a test between .* did not arrive intact"),
            ({"STRICT_MEMLOCK": "64"}, "fi_mr_reg failed: .* `ulimit -l` is 64 KiB"),
        ]:
            with self.subTest(fault):
                self.warns_once(self.works(**fault), TCP, f"{FALLS_BACK}: .*{reason}")
                self.warns_once(self.works(last=fault), TCP, f"{FALLS_BACK}: .*{reason}")

    def test_so_does_one_whose_messages_never_arrive(self):
        outcome = self.works(last={"STRICT_FAULT": "silence"})
        self.warns_once(outcome, TCP, f"{FALLS_BACK}: .* did not arrive within 10s")

    def test_a_transport_that_was_named_is_an_error_instead(self):
        named = {"ANYCCL_TRANSPORT": "ofi"}
        for rank in self.start([0, 0, 1], BENCH, {"STRICT_FAULT": "corrupt"}, named):
            self.assertEqual(rank.status, 2, rank)
            self.assertRegex(rank.errors, "the transport is ofi, but verbs;ofi_rxm failed a test")

    def test_a_link_that_cannot_be_registered_uses_its_socket(self):
        # That is enough for the test and for two links, and the last rank has four.
        words, last = f"{BENCH} all_to_all", {"STRICT_MEMLOCK": "6000"}
        outcome = self.works([0, 0, 1, 1, 2], words, last)
        self.warns_once(outcome, OFI, f"{FALLS_BACK} for some links: .* `ulimit -l` is 6000 KiB")

    def test_cards_that_are_down_or_ruled_out_are_passed_over(self):
        for host in range(2):
            add_dead_end(self.cluster, host, "ib0", f"10.9.{host}.1/24")
        self.assertEqual(self.works(STRICT_INTERFACE="-ib0,eth0"), (OFI, []))
        self.assertEqual(self.works(STRICT_INTERFACE="ib0,eth0", ANYCCL_IFNAME="eth"), (OFI, []))
        outcome = self.works(STRICT_INTERFACE="ib0", ANYCCL_IFNAME="eth")
        self.warns_once(
            outcome, TCP, "ANYCCL_IFNAME rules out every RDMA card, such as mlx5_0 on ib0"
        )


class DeviceMemory(Case):
    def on_gpus(self, hosts=(0, 1), words=SMALL_BENCH, last=None, **settings):
        return self.works(hosts, words, last, **(ON_GPUS | settings))

    def test_each_provider_gets_what_it_demands(self):
        for provider, backend in (
            ("verbs", "cuda"),
            ("verbs", "xpu"),
            ("cxi", "rocm"),
            ("psm3", "cuda"),
        ):
            with self.subTest(provider):
                outcome = self.on_gpus(STRICT_PROVIDER=provider, ANYCCL_BACKEND=backend)
                self.assertEqual(outcome, (["ofi"], []))

    def test_the_two_ends_need_not_agree(self):
        for fault in "no-hmem", "needs-cuda":
            with self.subTest(fault):
                self.assertEqual(self.on_gpus(last={"STRICT_FAULT": fault}), (["ofi"], []))

    def test_writes_that_go_astray_are_found_out(self):
        outcome = self.on_gpus(last={"STRICT_FAULT": "astray"})
        self.warns_once(outcome, ["ofi"], f"{STAYS_ON_HOST} .* did not arrive intact")

    def test_a_link_whose_slots_cannot_be_registered_keeps_them_on_the_host(self):
        words = f"{SMALL_BENCH} all_to_all"
        outcome = self.on_gpus([0, 1, 2], words, {"STRICT_FAULT": "small-bar"})
        self.warns_once(outcome, ["ofi"], f"{STAYS_ON_HOST} .* fi_mr_regattr failed")
