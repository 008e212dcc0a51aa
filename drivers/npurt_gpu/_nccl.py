"""One communicator of NCCL or RCCL, in the non-blocking mode that makes it safe to abort."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial

from npurt.driver import Membership
from npurt.driver.support import CallThread, PendingCall
from npurt.errors import AbortedError
from npurt_gpu._collectives import Call
from npurt_gpu._device import GpuDevice
from npurt_gpu._library import Gpu

_CONFIG_MAGIC, _CONFIG_VERSION = 0xCAFEBEEF, 21400


def create_unique_id(gpu: Gpu) -> bytes:
    """Start the library's rendezvous server, and return its address."""
    gpu.check_collectives()
    gpu.call("GetUniqueId", unique_id := gpu.ffi.new("UniqueId *"))
    return bytes(gpu.ffi.buffer(unique_id))


class NcclHandle:
    """Keeps two threads from being in the library at once for one communicator, and any from using it once it is freed.

    Creating and freeing it happen on a thread of its own: freeing may block, and a failed creation spoils the thread.
    """

    def __init__(self, device: GpuDevice) -> None:
        self._device = device
        self._gpu = device.gpu
        self._lock = threading.Lock()
        self._thread = CallThread()
        self._handle = device.gpu.ffi.new("address *")
        self._in_progress = (device.gpu.c.ncclInProgress,)

    def start_join(self, unique_id: bytes, member: Membership) -> PendingCall:
        """Begin to join. Once the result is done, `is_ready` tells when all ranks have."""
        ffi = self._gpu.ffi
        if len(unique_id) != ffi.sizeof("UniqueId"):
            raise ValueError(f"these bytes are not a root info of the {self._gpu.driver} driver")
        config = ffi.new("CommConfig *", (ffi.sizeof("CommConfig"), _CONFIG_MAGIC, _CONFIG_VERSION, False))
        arguments = self._handle, member.size, ffi.new("UniqueId *", (unique_id,))[0], member.rank, config
        return self._start(partial(self._gpu.call, "CommInitRankConfig", *arguments, tolerate=self._in_progress))

    def start_free(self, function: str) -> PendingCall:
        """Begin `CommAbort` or `CommDestroy`, which is the last call."""

        def free() -> None:
            handle, self._handle[0] = self._handle[0], 0
            if handle:
                self._gpu.call(function, handle, tolerate=self._in_progress)

        call = self._start(free)
        self._thread.stop(0)
        return call

    def _start(self, function: Callable[[], object]) -> PendingCall:
        def run() -> None:
            with self._lock, self._device.current():
                function()

        self._thread.submit(call := PendingCall(run))
        return call

    def launch(self, calls: Sequence[Call], stream: int) -> None:
        """Make calls as one group, with the device current. Their work is on the stream only once it `is_ready`."""
        gpu = self._gpu
        with self._lock:
            if not self._handle[0]:
                raise AbortedError("the communicator was aborted")
            gpu.call("GroupStart")
            try:
                for function, *arguments in calls:
                    gpu.call(function, *arguments, self._handle[0], stream, tolerate=self._in_progress)
            except BaseException:
                gpu.function("GroupEnd")()
                raise
            gpu.call("GroupEnd", tolerate=self._in_progress)

    def is_ready(self) -> bool:
        """Return whether the last call has taken effect, or raise the communicator's error. It does not block."""
        gpu, state = self._gpu, self._gpu.ffi.new("int *")
        if self._lock.locked():
            return False
        with self._lock:
            if not self._handle[0]:
                return False
            gpu.call("CommGetAsyncError", self._handle[0], state)
            if state[0] and state[0] not in self._in_progress:
                raise gpu.error("CommGetAsyncError", state[0])
        return not state[0]
