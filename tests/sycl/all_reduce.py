"""Two ranks all-reduce dpctl's memory on dpctl's queues: all_reduce.py BRIDGE FOLDER."""

import ctypes
import os
import sys
import time
from array import array
from pathlib import Path

import dpctl
from dpctl.memory import MemoryUSMDevice, MemoryUSMHost

COUNT = 1024
BYTES = 4 * COUNT

bridge, has_queued = ctypes.CDLL(sys.argv[1]), Path(sys.argv[2], "queued")
bridge.join.restype = ctypes.c_void_p
rank = int(os.environ["RANK"])

# ONEAPI_DEVICE_SELECTOR hides Level Zero's first device, so SYCL's numbers are one lower.
queue = dpctl.SyclQueue(f"level_zero:gpu:{rank}", property="in_order")
joined = ctypes.c_void_p(bridge.join(ctypes.c_void_p(queue.addressof_ref())))
assert bridge.device(joined) == rank + 1, bridge.device(joined)

given, result = (MemoryUSMHost(BYTES, queue=queue) for _ in range(2))
buffer = MemoryUSMDevice(BYTES, queue=queue)
address = ctypes.c_void_p(buffer._pointer)
for turn in range(4):
    memoryview(given)[:] = array("i", (it * (rank + 1) + turn for it in range(COUNT))).tobytes()
    # The first call opens the links, which needs both ranks. In the others rank 1 starts only when
    # rank 0 has queued everything, so they never end if a step waits on the host.
    marker = has_queued.with_suffix(f".{turn}")
    while turn and rank == 1 and not marker.exists():
        time.sleep(0.01)
    queue.memcpy_async(buffer, given, BYTES)
    bridge.all_reduce(joined, address, address, ctypes.c_size_t(COUNT))
    queue.memcpy_async(result, buffer, BYTES)
    marker.touch()
    queue.wait()
    got = array("i", bytes(memoryview(result))).tolist()
    assert got == [3 * it + 2 * turn for it in range(COUNT)], (turn, got[:4])

# An event is reused once its call has ended, and no earlier.
created = ctypes.c_int.in_dll(bridge, "events_created")
assert created.value == 1, created
memoryview(given)[:] = array("i", [1] * COUNT).tobytes()
for turn in range(3):
    marker = has_queued.with_suffix(f".burst{turn}")
    while rank == 1 and not marker.exists():
        time.sleep(0.01)
    queue.memcpy_async(buffer, given, BYTES)
    for _ in range(3):
        bridge.all_reduce(joined, address, address, ctypes.c_size_t(COUNT))
    queue.memcpy_async(result, buffer, BYTES)
    marker.touch()
    queue.wait()
    assert set(memoryview(result).cast("i")) == {8}
    # Rank 1's calls may end as it makes them.
    assert created.value == 3 if rank == 0 else created.value <= 3, (turn, created)

# The call must come after a host task, of which Level Zero knows nothing.
late = array("i", [rank + 1] * COUNT)
bridge.copy_in_a_slow_host_task(
    ctypes.c_void_p(queue.addressof_ref()),
    ctypes.c_void_p(given._pointer),
    ctypes.c_void_p(late.buffer_info()[0]),
    ctypes.c_size_t(BYTES),
)
queue.memcpy_async(buffer, given, BYTES)
bridge.all_reduce(joined, address, address, ctypes.c_size_t(COUNT))
queue.memcpy_async(result, buffer, BYTES)
queue.wait()
got = array("i", bytes(memoryview(result))).tolist()
assert got == [3] * COUNT, got[:4]
bridge.leave(joined)
