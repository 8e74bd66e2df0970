"""`monitored_barrier`, in which rank 0 names the ranks that have not come in time."""

import time
from datetime import timedelta

from .. import _native
from .._batch import Call
from .._errors import AnycclError, TimedOutError

# PyTorch's own tags are below 2**31.
_TAG = 2**32 - 1


def barrier(comm: _native.Communicator, timeout: timedelta, waits_for_all: bool) -> None:
    def post(collective: str, peer: int) -> _native.Work:
        comm.post([Call(collective, "u8", 0, root=peer, tag=_TAG)], (), work := _native.Work())
        return work

    if comm.rank:
        try:
            for work in post("send", 0), post("recv", 0):
                work.wait(None)
        except AnycclError as error:
            raise type(error)(
                f"Rank {comm.rank} successfully reached monitoredBarrier, but rank 0 has not let "
                f"it pass, and its log names the cause: {error}"
            ) from None
        return
    deadline, missing = time.monotonic() + timeout.total_seconds(), list[str]()
    for peer, work in [(peer, post("recv", peer)) for peer in range(1, comm.size)]:
        if (waits_for_all or not missing) and not work.wait(deadline - time.monotonic()):
            missing.append(str(peer))
    if missing:
        # The others would wait for an answer.
        comm.abort()
        raise TimedOutError(
            f"{'Ranks' if waits_for_all else 'Rank'} {', '.join(missing)} failed to pass "
            f"monitoredBarrier in {timeout // timedelta(milliseconds=1)} ms"
        )
    for work in [post("send", peer) for peer in range(1, comm.size)]:
        work.wait(None)
