"""A batch that is under way."""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta

from . import _native
from ._errors import AbortedError, TimedOutError


def seconds_of(timeout: float | timedelta | None) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


class Work:
    """Calls that run while the caller goes on. They keep their arrays alive until they end."""

    def __init__(self, native: _native.Work, copies: list[Callable[[], object]]) -> None:
        self._native, self._copies, self._lock = native, copies, threading.Lock()
        # Why the calls could not be made, or their results not copied.
        self._error: Exception | None = None

    def _refuse(self, error: Exception) -> None:
        self._error = error
        self._native.cancel()

    def _finish(self, seconds: float | None) -> bool:
        try:
            if not self._native.wait(seconds):
                return False
        except AbortedError as error:
            raise self._error or error from None
        with self._lock:
            try:
                while self._copies:
                    self._copies.pop(0)()
            except Exception as error:
                self._error, self._copies = error, []
        if self._error:
            raise self._error
        return True

    def wait(self, timeout: float | timedelta | None = None) -> bool:
        """Blocks until the results are there, or raises why not. A timeout cancels nothing."""
        if not self._finish(seconds := seconds_of(timeout)):
            raise TimedOutError(f"the call has not ended within {seconds} s")
        return True

    def is_completed(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        is_done = self._native.is_done()
        if is_done and not self._native.has_failed():
            with contextlib.suppress(Exception):
                self._finish(0)
        return is_done

    def exception(self) -> Exception | None:
        """What `wait` raises, if the calls have ended badly."""
        try:
            self._finish(0)
        except Exception as error:
            return error
        return None
