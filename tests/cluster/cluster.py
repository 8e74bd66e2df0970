"""Hosts made of network namespaces. It must run under ci/check-cluster, which isolates it."""

import itertools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ANYCCL = os.environ["CLUSTER_PREFIX"] + "/bin/anyccl"
DEADLINE_SECONDS = 600
PORT = 29400


def shell(script: str) -> str:
    return subprocess.run(
        ["sh", "-ec", script], check=True, timeout=60, stdout=subprocess.PIPE, text=True
    ).stdout


@dataclass
class Ended:
    status: int
    output: str
    errors: str

    def json(self) -> Any:
        assert self.status == 0, self
        return json.loads(self.output)


class Process:
    def __init__(self, command: Sequence[str], folder: Path, settings: dict[str, str]) -> None:
        self.output, self.errors = folder / "output", folder / "errors"
        with self.output.open("w") as output, self.errors.open("w") as errors:
            self.child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                cwd=folder,
                env=os.environ | {"HOME": str(folder.parent)} | settings,
            )

    def wait(self, seconds: float = DEADLINE_SECONDS) -> Ended:
        return Ended(self.child.wait(seconds), self.output.read_text(), self.errors.read_text())

    def wait_until_it_prints(self, text: str) -> None:
        deadline = time.monotonic() + DEADLINE_SECONDS
        while text not in self.output.read_text():
            assert self.child.poll() is None, self.wait()
            assert time.monotonic() < deadline, f"it never printed {text}"
            time.sleep(0.02)

    def end(self) -> None:
        self.child.kill()
        self.child.wait()


def report_of(ranks: Sequence[Process]) -> Any:
    """What rank 0 has printed, once all have succeeded."""
    ended = [rank.wait() for rank in ranks]
    assert all(rank.status == 0 for rank in ended), "\n".join(r.output + r.errors for r in ended)
    return ended[0].json()


class Cluster(ExitStack):
    """Hosts with an interface on each of some switches, which have a subnet each.

    The hosts have one name, one kernel and one file system.
    """

    def __init__(self, hosts: int, ipv6: bool = False, links: int = 1) -> None:
        super().__init__()
        self.hosts, self.ipv6, self.links = hosts, ipv6, links

    def __enter__(self) -> "Cluster":
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        for link in range(self.links):
            shell(f"ip link add switch{link} up type bridge")
            self.callback(shell, f"ip link delete switch{link}")
        for host in range(self.hosts):
            shell(f"ip netns add host{host}; ip -n host{host} link set lo up")
            self.callback(shell, f"ip netns delete host{host}")
            for link in range(self.links):
                subnet, port = "64 nodad" if self.ipv6 else "24", f"port{host}-{link}"
                shell(f"""
                    ip link add {port} up master switch{link} \\
                        type veth peer name eth{link} netns host{host}
                    ip -n host{host} address add {self.address(host, link)}/{subnet} dev eth{link}
                    ip -n host{host} link set eth{link} up
                """)
                self.callback(shell, f"ip link delete {port}")
        self.wait_for_links()
        return self

    def wait_for_links(self) -> None:
        """The kernel notes a carrier up to a second late."""
        deadline = time.monotonic() + 30
        for host, link in itertools.product(range(self.hosts), range(self.links)):
            while "state UP" not in shell(f"ip -n host{host} link show eth{link}") or (
                "state forwarding" not in shell(f"bridge link show dev port{host}-{link}")
            ):
                assert time.monotonic() < deadline, f"host {host} has no link"
                time.sleep(0.02)

    def address(self, host: int, link: int = 0) -> str:
        return f"fd0{link}::{host + 1}" if self.ipv6 else f"10.0.{link}.{host + 1}"

    def on(self, host: int, script: str) -> str:
        return shell(f"ip netns exec host{host} sh -ec '{script}'")

    def cut(self, host: int, link: int = 0) -> None:
        """Drops its packets at one switch, so that neither side sees a link go down."""
        shell(f"ip link set port{host}-{link} nomaster")

    def shape(self, rate: str, link: int = 0) -> None:
        """Limits what hosts send on one link. The burst is a millisecond's worth at 1 Gbit/s."""
        for host in range(self.hosts):
            limit = f"tbf rate {rate} burst 128k latency 20ms"
            self.on(host, f"tc qdisc add dev eth{link} root {limit}")

    def bytes_sent(self, host: int, link: int = 0) -> int:
        return int(self.on(host, f"cat /sys/class/net/eth{link}/statistics/tx_bytes"))

    def start(self, host: int, command: Sequence[str], **settings: str) -> Process:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        process = Process(["ip", "netns", "exec", f"host{host}", *command], folder, settings)
        self.callback(process.end)
        return process

    def start_ranks(
        self, hosts: Sequence[int], words: str, last: dict[str, str] | None = None, **settings: str
    ) -> list[Process]:
        """Starts `anyccl` as one rank on each of `hosts`. The last gets the settings in `last`."""
        first = self.address(hosts[0])
        settings = {
            "ANYCCL_RENDEZVOUS": f"tcp://{f'[{first}]' if self.ipv6 else first}:{PORT}",
            "ANYCCL_BACKEND": "host",
            "WORLD_SIZE": str(len(hosts)),
        } | settings
        return [
            self.start(
                host,
                [ANYCCL, *words.split()],
                RANK=str(rank),
                LOCAL_RANK=str(hosts[:rank].count(host)),
                **(settings | last if last and rank == len(hosts) - 1 else settings),
            )
            for rank, host in enumerate(hosts)
        ]
