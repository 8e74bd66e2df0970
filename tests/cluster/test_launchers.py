"""The real launchers, with no setting of ours unless a test gives one."""

import os
import unittest
from pathlib import Path

from cluster import ANYCCL, Cluster, report_of

PEERS = Path(os.environ["CLUSTER_PEERS"])
BENCH = [ANYCCL, "bench", "-e", "64", "--iters", "2", "--json"]
CONFORMANCE = [ANYCCL, "conformance", "--filter", "split/", "--json"]
TORCHRUN = [f"{PEERS}/torch/bin/torchrun", "--no-python"]
MPIRUN = [f"{PEERS}/openmpi/bin/mpirun", "--allow-run-as-root", "--oversubscribe"]
MPICH = [f"{PEERS}/mpich/bin/mpiexec"]
INTEL = [f"{PEERS}/intel/bin/mpiexec.hydra", "-bootstrap", "fork"]

# It is called as ssh is: options, a host, and a command.
REMOTE_SHELL = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
"""


class OneHost(unittest.TestCase):
    def runs(self, launcher):
        with Cluster(1) as cluster:
            report = cluster.start(0, launcher + BENCH).wait().json()
            self.assertEqual((report["ranks"], report["transports"]), (3, ["shm"]))
            report = cluster.start(0, launcher + CONFORMANCE).wait().json()
            self.assertEqual((report["ranks"], report["failed"], report["skipped"]), (3, 0, 0))

    def test_torchrun(self):
        self.runs([*TORCHRUN, "--nproc-per-node=3", "--master-port=29500"])

    def test_open_mpi(self):
        self.runs([*MPIRUN, "-n", "3"])

    def test_mpich(self):
        self.runs([*MPICH, "-n", "3"])

    def test_intel_mpi(self):
        self.runs([*INTEL, "-n", "3"])

    def test_no_launcher_lets_the_command_start_ranks_of_its_own(self):
        with Cluster(1) as cluster:
            for launcher in MPIRUN, MPICH, INTEL:
                refused = cluster.start(0, [*launcher, "-n", "2", *BENCH, "-n", "2"]).wait()
                self.assertNotEqual(refused.status, 0, refused)
                self.assertIn("a launcher has already made this process a rank", refused.errors)

    def test_jobs_side_by_side_stay_apart(self):
        with Cluster(1) as cluster:
            jobs = [(launcher, ranks) for launcher in (MPIRUN, MPICH, INTEL) for ranks in (2, 3)]
            started = [cluster.start(0, [*it, "-n", str(ranks), *BENCH]) for it, ranks in jobs]
            self.assertEqual([job.wait().json()["ranks"] for job in started], [2, 3] * 3)


class TwoHosts(unittest.TestCase):
    def setUp(self):
        self.cluster = self.enterContext(Cluster(2))
        self.first = self.cluster.address(0)
        self.remote_shell = self.cluster.folder / "remote-shell"
        self.remote_shell.write_text(REMOTE_SHELL)
        self.remote_shell.chmod(0o700)

    def assert_spans_both(self, report):
        self.assertEqual((report["ranks"], sorted(report["transports"])), (4, ["shm", "tcp"]))

    def needs_an_address(self, launcher, advice):
        """The error's advice, followed to the letter, is enough."""
        refused = self.cluster.start(0, launcher + BENCH).wait()
        self.assertNotEqual(refused.status, 0, refused)
        self.assertIn(advice, refused.errors)
        flags = advice.replace("HOST:PORT", f"{self.first}:29400").split()[1:]
        self.assert_spans_both(self.cluster.start(0, launcher + flags + BENCH).wait().json())

    def test_torchrun(self):
        flags = ["--nnodes=2", "--nproc-per-node=2", f"--master-addr={self.first}"]
        agents = [
            self.cluster.start(host, [*TORCHRUN, *flags, f"--node-rank={host}", *BENCH])
            for host in range(2)
        ]
        self.assert_spans_both(report_of(agents))

    def test_open_mpi(self):
        flags = ["--prtemca", "plm_ssh_agent", str(self.remote_shell)]
        flags += ["--host", "localhost:2,host1:2", "--map-by", "ppr:2:node", "--bind-to", "none"]
        self.needs_an_address(MPIRUN + flags, "mpirun -x ANYCCL_RENDEZVOUS=tcp://HOST:PORT")

    def test_mpich(self):
        flags = ["-launcher", "ssh", "-launcher-exec", str(self.remote_shell), "-iface", "eth0"]
        flags += ["-hosts", "localhost,host1", "-ppn", "2", "-n", "4"]
        self.needs_an_address(MPICH + flags, "mpiexec -genv ANYCCL_RENDEZVOUS tcp://HOST:PORT")
