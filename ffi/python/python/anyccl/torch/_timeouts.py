"""A group's timeout, which a call or a wait with a longer one of its own extends meanwhile."""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta

from .. import _native


class Timeouts:
    def __init__(self, comm: _native.Communicator, usual: timedelta) -> None:
        self._comm, self.usual = comm, usual
        self._longer: list[timedelta] = []
        self._lock = threading.Lock()

    def set(self, usual: timedelta) -> None:
        with self._lock:
            self._apply(usual)
            self.usual = usual

    def extend(self, timeout: timedelta) -> Callable[[], None]:
        """Gives what ends the extension."""
        if timeout <= self.usual:
            return lambda: None
        self._change(lambda: self._longer.append(timeout))
        return lambda: self._change(lambda: self._longer.remove(timeout))

    def _change(self, change: Callable[[], None]) -> None:
        # The group may have been destroyed.
        with self._lock, contextlib.suppress(ValueError):
            change()
            self._apply(self.usual)

    def _apply(self, usual: timedelta) -> None:
        self._comm.set_timeout(max([usual, *self._longer]).total_seconds())
