"""Ways to meet, and what the death or the interruption of a process looks like from Python."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

ARRAYS = """
import anyccl, anyccl.distributed as dist, array, os, sys
rank, place = int(sys.argv[1]), sys.argv[2]
data = array.array("f", [rank + 1])
"""
JOINED = ARRAYS + "dist.init_process_group(f'file://{place}/meet', rank=rank, world_size=2)\n"
TORCH = """
import anyccl.torch, os, sys, torch, torch.distributed as dist
rank, place = int(sys.argv[1]), sys.argv[2]
data = torch.ones(1)
dist.init_process_group("anyccl", f"file://{place}/meet", rank=rank, world_size=2)
"""


class Processes(unittest.TestCase):
    def enter(self, context):
        self.addCleanup(context.__exit__, None, None, None)
        return context.__enter__()

    def start(self, prelude, script, ranks=2):
        folder = self.enter(tempfile.TemporaryDirectory())
        command = [sys.executable, "-uc", prelude + textwrap.dedent(script)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        environment = os.environ | {"HOME": folder}
        started = []
        for rank in range(ranks):
            process = subprocess.Popen(
                [*command, str(rank), folder], text=True, env=environment, **pipes
            )
            started.append(self.enter(process))
            self.addCleanup(process.kill)
        return started

    def both_print_the_sum(self, script):
        script = textwrap.dedent(script) + "\ndist.all_reduce(data); print(data[0])"
        for rank in self.start(ARRAYS, script):
            self.assertEqual(rank.communicate(timeout=120), ("3.0\n", ""))

    def test_joining_at_an_address_and_through_the_environment(self):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            url = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        self.both_print_the_sum(f"dist.init_process_group('{url}', rank=rank, world_size=2)")
        self.both_print_the_sum(f"""
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", ANYCCL_RENDEZVOUS="{url}")
            dist.init_process_group("env://")""")

    def test_a_rank_that_cannot_start_tells_its_peer(self):
        reasons = {"device=5": "no device 5", "device=-1": "negative", "timeout=-1": "timeout"}
        for keyword, reason in reasons.items():
            script = f"""
                bad = dict({keyword}) if rank else {{}}
                dist.init_process_group(f"file://{{place}}/meet", rank=rank, world_size=2, **bad)"""
            told, own = (rank.communicate(timeout=120)[1] for rank in self.start(ARRAYS, script))
            self.assertRegex(told, f"RemoteError: rank 1 failed during start-up: .*{reason}")
            self.assertIn(reason, own)

    def test_ranks_must_agree_on_the_encrypt_argument(self):
        for value, word in (False, "0"), (True, "1"):
            script = f"""
                own = dict(rank=rank, encrypt={value} if rank else "auto")
                dist.init_process_group(f"file://{{place}}/meet", world_size=2, **own)"""
            for rank in self.start(ARRAYS, script):
                errors = rank.communicate(timeout=120)[1]
                self.assertIn(f"ANYCCL_ENCRYPT is {word} on rank 1, but auto on rank 0", errors)

    def test_a_tuning_table_must_fit_the_job_but_not_its_subgroups(self):
        sample = Path(__file__).parents[3] / "tests" / "tuning" / "format_1.json"
        table = Path(self.enter(tempfile.TemporaryDirectory())) / "table.json"
        is_crowded = str(len(os.sched_getaffinity(0)) < 2).lower()
        table.write_text(sample.read_text().replace("false", is_crowded))
        prelude = f"import os; os.environ.update(ANYCCL_TUNING='{table}', ANYCCL_TRANSPORT='tcp')"
        for rank in self.start(prelude + TORCH, "dist.new_group([0]); dist.barrier(); print('ok')"):
            self.assertEqual(rank.communicate(timeout=120)[0], "ok\n")
        for rank in self.start(prelude.replace("'tcp'", "'shm'") + TORCH, ""):
            self.assertIn("was made for the transport tcp", rank.communicate(timeout=120)[1])

    def test_joining_twice_through_a_store(self):
        self.both_print_the_sum("""
            class Store:
                def set(self, key, value):
                    os.symlink(value.hex(), place + "/new")
                    os.rename(place + "/new", place + "/key")
                def get(self, key):
                    path = place + "/key"
                    return bytes.fromhex(os.readlink(path)) if os.path.islink(path) else None
            dist.init_process_group(store=Store(), rank=rank, world_size=2)
            dist.destroy_process_group()
            dist.init_process_group(store=Store(), rank=rank, world_size=2)""")

    def test_a_stores_own_error_comes_through(self):
        script = "dist.init_process_group(store=object(), rank=0, world_size=2)"
        (rank,) = self.start(ARRAYS, script, ranks=1)
        self.assertIn("has no attribute 'set'", rank.communicate(timeout=120)[1])

    def test_a_killed_rank_is_named(self):
        script = """
            dist.barrier()
            os.kill(os.getpid(), 9) if rank else dist.all_reduce(data)"""
        for prelude in JOINED, TORCH:
            errors = self.start(prelude, script)[0].communicate(timeout=120)[1]
            self.assertRegex(errors, r"anyccl.RemoteError: rank 1 is gone: .*call . \(")

    def test_a_killed_rank_ends_a_wait_on_a_window(self):
        for transport in "shm", "tcp":
            prelude = f"import os; os.environ['ANYCCL_TRANSPORT'] = '{transport}'" + JOINED
            script = """
                (window := dist.create_window(1)).signal(1)
                (window.wait(0, 2), os.kill(os.getpid(), 9)) if rank else window.wait(0, 1)"""
            errors = self.start(prelude, script)[0].communicate(timeout=120)[1]
            self.assertRegex(errors, r"anyccl.RemoteError: rank 1 is gone: .*window 1")

    def test_a_rank_that_exits_with_its_window_is_named_by_one_that_never_heard_from_it(self):
        script = """
            import ctypes
            os.environ["ANYCCL_TRANSPORT"] = "tcp"
            dist.init_process_group(f"file://{place}/meet", rank=rank, world_size=3)
            window = dist.create_window(1)
            dist.all_reduce(data)
            [lambda: window.wait(0, 1), lambda: ctypes.CDLL(None).exit(0), input][rank]()"""
        errors = self.start(ARRAYS, script, ranks=3)[0].communicate(timeout=120)[1]
        self.assertRegex(errors, r"RemoteError: rank 1 is gone: it exited")

    def test_ctrl_c_ends_any_wait_during_which_other_threads_run(self):
        for prelude, wait in [
            (ARRAYS, "dist.init_process_group(f'file://{place}/meet', rank=0, world_size=2)"),
            (JOINED, "dist.all_reduce(data)"),
            (JOINED, "dist.all_reduce(data, async_op=True).wait()"),
            (JOINED, "dist.irecv(data, 1).wait()"),
            (JOINED + "window = dist.create_window(1)\n", "window.wait(0, 1)"),
            (TORCH, "dist.all_reduce(data)"),
        ]:
            script = f"""
                import signal, threading
                signal.signal(signal.SIGINT, signal.default_int_handler)
                threading.Timer(0.3, print, ["waiting"]).start()
                input() if rank else {wait}"""
            first = self.start(prelude, script)[0]
            self.assertEqual(first.stdout.readline(), "waiting\n")
            first.send_signal(signal.SIGINT)
            self.assertRegex(first.communicate(timeout=120)[1], r"KeyboardInterrupt\n$", wait)

    def test_a_signals_handler_cannot_hang_the_call_that_it_interrupts(self):
        script = """
            import signal
            signal.signal(signal.SIGALRM, lambda *_: dist.barrier())
            input() if rank else (signal.alarm(1), dist.all_reduce(data))"""
        errors = self.start(JOINED, script)[0].communicate(timeout=120)[1]
        self.assertIn("ValueError: a signal's handler cannot use a group", errors)

    def test_exiting_with_a_future_still_pending(self):
        script = "input() if rank else dist.irecv(data, 1).get_future().then(print)"
        first = self.start(TORCH, script)[0]
        self.assertEqual((first.communicate(timeout=120), first.returncode), (("", ""), 0))
