"""Keeping a group's collectives in one order on all ranks, though callbacks make some of them.

A callback runs on its attacher's thread if the future is complete, and otherwise later, on a thread
of the group's. That differs between ranks. So while a future is outstanding, the group's next
collectives wait their turn behind its callbacks, and the order is the same as if all ran at once.
"""

import atexit
import itertools
import os
import threading
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.futures import Future

from .. import _native
from .._errors import MismatchError

Action = Callable[[], object]

# The futures and turns that are outstanding in the process. With none, no call need ask.
OUTSTANDING: set[object] = set()
_DELAY_SECONDS = 0.05
_clock = itertools.count(1)
_thread = threading.local()


@dataclass(eq=False)
class _Callbacks:
    """Those of one future."""

    made: int
    # Whose later collectives wait for them, if any do.
    order: "Order | None"
    # Whether the group has made another call since, but before this callback was attached.
    is_late: bool


def is_in_callback() -> bool:
    return getattr(_thread, "callbacks", None) is not None


class _Finisher:
    """A thread that acts as works end."""

    _STOP = 0

    def __init__(self) -> None:
        self._queue, self._tokens = _native.Completions(), itertools.count(1)
        self._actions: dict[int, Action] = {}
        self._delayed: list[tuple[_native.Work, Action]] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def after(self, work: _native.Work | None, action: Action) -> None:
        token = next(self._tokens)
        with self._lock:
            self._actions[token] = action
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="anyccl", daemon=True)
                self._thread.start()
                _RUNNING.add(self)
        work.notify(self._queue, token) if work else self._queue.put(token)

    def eventually(self, work: _native.Work, action: Action) -> None:
        """The same with a delay, which saves a wake-up for each work that is waited for at once."""
        if not threading.main_thread().is_alive():
            return self.after(work, action)
        with self._lock:
            self._delayed.append((work, action))
            if len(self._delayed) == 1:
                timer = threading.Timer(_DELAY_SECONDS, self._take_up_delayed)
                # It would inherit that from a callback's thread, and outlive the interpreter.
                timer.daemon = False
                timer.start()

    def _take_up_delayed(self) -> None:
        with self._lock:
            delayed, self._delayed = self._delayed, []
        for work, action in delayed:
            if work.is_done():
                action()
            # No thread can start while the interpreter ends.
            elif threading.main_thread().is_alive():
                self.after(work, action)

    def _run(self) -> None:
        while token := self._queue.get():
            try:
                self._actions.pop(token)()
            except Exception:
                # Other works need this thread.
                traceback.print_exc()
            with self._lock:
                if self._is_closed and not self._actions:
                    self._thread = None
                    return _RUNNING.discard(self)

    def close(self) -> None:
        """The thread ends whenever it has nothing left to do."""
        self._is_closed = True
        if self._thread:
            self.after(None, lambda: None)

    def stop(self) -> None:
        if thread := self._thread:
            self._queue.put(self._STOP)
            thread.join(5)


_RUNNING: set[_Finisher] = set()
os.register_at_fork(after_in_child=_RUNNING.clear)
os.register_at_fork(after_in_child=OUTSTANDING.clear)


@atexit.register
def _stop_all() -> None:
    # A thread that is inside PyTorch when the interpreter ends aborts the process.
    for finisher in list(_RUNNING):
        finisher.stop()


class Order:
    def __init__(self, abort: Action) -> None:
        # A message's callback may have to wait for a turn.
        self.finisher, self._for_messages, self._abort = _Finisher(), _Finisher(), abort
        # The calls that wait for their turns, and the callbacks that come before any of them.
        self._unmade: deque[Action] = deque()
        self._waiting_callbacks: set[_Callbacks] = set()
        self._turns: deque[tuple[_native.Work | None, Action]] = deque()
        self._lock = threading.RLock()
        self._last_call = 0
        # The future of the last collective, until there is another.
        self._open: tuple[Future[Any], _Callbacks] | None = None

    def must_wait(self) -> bool:
        """Takes in that a collective is being made, and says whether it has to wait its turn."""
        callbacks: _Callbacks | None = getattr(_thread, "callbacks", None)
        if callbacks and callbacks.order is self and not callbacks.is_late:
            return False
        if callbacks and (callbacks.order is self or callbacks.made < self._last_call):
            self._abort()
            raise MismatchError(
                "a future's callback has made a collective call, which other ranks may make in "
                "another order, since the group has had a later call; make the call on the "
                "future's own group, and attach the callback before that group's next call"
            )
        self._last_call = callbacks.made if callbacks else next(_clock)
        with self._lock:
            previous, self._open = self._open, None
        if previous:
            future, its = previous
            future.add_done_callback(lambda _: _mark_late(its))
        return bool(self._turns)

    def is_in_own_callback(self) -> bool:
        return is_in_callback() and _thread.callbacks.order is self

    def is_idle(self) -> bool:
        return not self._turns

    def in_turn(self, work: _native.Work | None, action: Action) -> None:
        """Acts after all earlier turns, and once the work has ended."""
        with self._lock:
            self._turns.append((work, action))
            if len(self._turns) == 1:
                OUTSTANDING.add(self)
                self.finisher.after(work, self._take_turn)

    def _take_turn(self) -> None:
        try:
            self._turns[0][1]()
        finally:
            with self._lock:
                self._turns.popleft()
                if self._turns:
                    self.finisher.after(self._turns[0][0], self._take_turn)
                else:
                    self._open = None
                    OUTSTANDING.discard(self)

    def make_in_turn(self, make: Action) -> None:
        def make_unless_hurried() -> None:
            if self._unmade and self._unmade[0] is make:
                self._unmade.popleft()()

        with self._lock:
            self._unmade.append(make)
            self.in_turn(None, make_unless_hurried)

    def hurry(self) -> None:
        """Makes the calls that wait their turn, since a callback ahead of them waits for one."""
        with self._lock:
            unmade, self._unmade = self._unmade, deque()
            for callbacks in self._waiting_callbacks:
                callbacks.is_late = True
        for make in unmade:
            make()

    def run_in_turn(self, calls: Action) -> None:
        """Runs blocking calls that no other may come between."""
        self.make_in_turn(lambda: self._run(_Callbacks(next(_clock), self, False), calls))

    def close(self) -> None:
        self.finisher.close()
        self._for_messages.close()

    def await_turn(self) -> None:
        has_come = threading.Event()
        self.in_turn(None, has_come.set)
        has_come.wait()

    def complete_in_turn(
        self, work: _native.Work | None, future: Future[Any], complete: Action, is_last: bool
    ) -> None:
        """Completes a collective's future. `is_last` says that the group has had no later one."""
        callbacks = _Callbacks(next(_clock), self, is_late=not is_last)
        with self._lock:
            self._waiting_callbacks.add(callbacks)
            self.in_turn(work, lambda: self._run(callbacks, complete))
            self._open = (future, callbacks) if is_last else self._open

    def complete_apart(self, work: _native.Work, complete: Action) -> None:
        """Completes a message's future. No collective waits for that, lest the two deadlock."""
        callbacks = _Callbacks(next(_clock), None, is_late=False)
        OUTSTANDING.add(callbacks)
        self._for_messages.after(work, lambda: self._run(callbacks, complete))

    def _run(self, callbacks: _Callbacks, complete: Action) -> None:
        outer, _thread.callbacks = getattr(_thread, "callbacks", None), callbacks
        try:
            complete()
        finally:
            _thread.callbacks = outer
            OUTSTANDING.discard(callbacks)
            with self._lock:
                self._waiting_callbacks.discard(callbacks)


def _mark_late(callbacks: _Callbacks) -> None:
    # Otherwise the future was complete, and later callbacks run on their attacher's thread.
    if getattr(_thread, "callbacks", None) is callbacks:
        callbacks.is_late = True
