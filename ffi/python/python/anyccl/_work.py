"""A batch that is under way."""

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
        self._refusal: Exception | None = None

    def refuse(self, error: Exception) -> None:
        """Ends one whose calls could not be made."""
        self._refusal = error
        self._native.cancel()

    def _has_ended(self, seconds: float | None) -> bool:
        try:
            return self._native.wait(seconds)
        except AbortedError as error:
            raise self._refusal or error from None

    def wait(self, timeout: float | timedelta | None = None) -> bool:
        """Blocks until the results are there, or raises why not. A timeout cancels nothing."""
        seconds = seconds_of(timeout)
        if not self._has_ended(seconds):
            raise TimedOutError(f"the call has not ended within {seconds} s")
        with self._lock:
            while self._copies:
                self._copies.pop()()
        return True

    def is_completed(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._native.is_done() and (self._native.has_failed() or self.wait())

    def exception(self) -> Exception | None:
        """What `wait` raises, if the calls have ended badly."""
        try:
            self._has_ended(0)
        except Exception as error:
            return error
        return None
