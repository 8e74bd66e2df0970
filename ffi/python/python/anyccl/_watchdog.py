"""Ending a process that waits behind a failed call on a GPU, as PyTorch's watchdog does for NCCL.

The stream stays held meanwhile, so nothing uses the call's output.
"""

import os
import sys
import threading
import time
import weakref

from . import _native

# The script may get the error by itself until then. The library fails the device at 10 s.
_ASK_WITHIN_SECONDS = 5.0
_LOOK_EVERY_SECONDS = 0.25


def watch(owner: object, comm: _native.Communicator, ends_process: bool) -> None:
    """Watches for as long as `owner` lives."""
    is_over = threading.Event()
    thread = threading.Thread(
        target=_run, args=(comm, ends_process, is_over), name="anyccl-watchdog", daemon=True
    )
    thread.start()
    weakref.finalize(owner, is_over.set)


def _run(comm: _native.Communicator, ends_process: bool, is_over: threading.Event) -> None:
    since = None
    while not is_over.wait(_LOOK_EVERY_SECONDS):
        if (failure := comm.held_failure()) is None:
            continue
        if since is None:
            since = time.monotonic()
            print(f"anyccl error: a call on a GPU has failed: {failure}", file=sys.stderr)
        if ends_process and time.monotonic() - since > _ASK_WITHIN_SECONDS:
            print("anyccl error: ending the process, lest it use that output", file=sys.stderr)
            sys.stderr.flush()
            os._exit(1)
