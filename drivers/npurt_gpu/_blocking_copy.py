"""Copies between a device and ordinary host memory.

The vendors' own would block where no timeout can end them, and they may have to wait for other streams' work, since
streams share hardware queues. So these go through a pinned buffer, and wait as all else does.
"""

from __future__ import annotations

import ctypes
import threading

from npurt.driver import CopyKind, Label
from npurt.driver.support import STAGE_BYTES
from npurt_gpu._device import GpuDevice
from npurt_gpu._stream import GpuStream

_LABEL = Label("a blocking copy", ("", 0, ""))


class BlockingCopies:
    """One device's stream for them, which is made at first use."""

    def __init__(self, device: GpuDevice) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._stream: GpuStream | None = None
        self._errors: list[BaseException] = []

    def copy(self, target: int, source: int, nbytes: int, kind: CopyKind) -> None:
        with self._lock:
            self._stream = self._stream or GpuStream(self._device, lambda label, error: self._errors.append(error))
            for start in range(0, nbytes, STAGE_BYTES):
                self._copy_piece(self._stream, target + start, source + start, min(STAGE_BYTES, nbytes - start), kind)

    def _copy_piece(self, stream: GpuStream, target: int, source: int, nbytes: int, kind: CopyKind) -> None:
        buffer, is_upload = stream.scratch("host", STAGE_BYTES), kind is CopyKind.HOST_TO_DEVICE
        if is_upload:
            ctypes.memmove(buffer, source, nbytes)
        try:
            stream.copy(*((target, buffer) if is_upload else (buffer, source)), nbytes, kind, _LABEL)
            stream.synchronize(None, _LABEL)
        except KeyboardInterrupt:  # nothing keeps the device's memory for this copy, so only a second one ends the wait
            stream.synchronize(None, _LABEL)
            raise
        if self._errors:
            raise self._errors.pop()
        if not is_upload:
            ctypes.memmove(target, buffer, nbytes)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
