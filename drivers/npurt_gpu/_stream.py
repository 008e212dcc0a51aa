"""Streams, which turn each operation into steps for their queue."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from npurt.driver import (
    CopyKind,
    DriverStream,
    Elementwise,
    FailureHandler,
    Label,
    Matmul,
    PeerCopy,
    StridedCopy,
    StridedElementwise,
)
from npurt.driver.support import Scratch, merge_blocks, queue_staged
from npurt_gpu._device import GpuDevice
from npurt_gpu._launches import copy_step, elementwise_step, strided_copy_steps
from npurt_gpu._matmul import Blas
from npurt_gpu._queue import GpuEvent, Step, StreamQueue

_MAX_PEER_RUNS = 4096
"""Each run of a copy between devices is a call. With more than this many, they are packed and go through the host."""


class GpuStream(DriverStream):
    """A stream. Compiling and allocating happen at the call, so that their errors are raised there."""

    def __init__(self, device: GpuDevice, on_failure: FailureHandler) -> None:
        self.device = device
        self.queue = queue = StreamQueue(device, on_failure)
        self._gpu = device.gpu
        self._watchdogs = device.devices.watchdogs
        memory = device.devices.memory
        self._scratch = Scratch(
            lambda purpose, nbytes: memory.allocate(device.index, nbytes, pinned=purpose == "host"),
            lambda purpose, address: memory.free(address),
        )
        self.scratch = partial(self._scratch.get, release_later=queue.release_later)
        """Takes a purpose and a size, and returns the address of memory for one operation."""
        self._blas = Blas(device, queue.handle, self.scratch)
        self._helpers: dict[int, GpuStream] = {}
        """By device: the stream that does that device's half of this stream's copies through the host."""

    @property
    def native_handle(self) -> int:  # type: ignore[override]
        self._watchdogs.poll(lambda: self.queue.is_submitted, None)
        return self.queue.handle

    def launch_native(self, function: Callable[[int], object], label: Label) -> None:
        handle = self.native_handle
        with self.device.current():
            function(handle)

    def call(self, function: Callable[[], object], label: Label) -> None:
        def run() -> None:
            self.queue.block_until(self.queue.mark().is_complete)
            function()

        self.queue.defer(run, label)

    def _submit(self, steps: Iterable[Step], label: Label) -> None:
        for step in steps:
            self.queue.submit(step, label)

    def copy(self, target: int, source: int, nbytes: int, kind: CopyKind, label: Label) -> None:
        self.queue.submit(copy_step(self._gpu, self.queue.handle, target, source, nbytes, kind), label)

    def copy_strided(self, work: StridedCopy, label: Label) -> None:
        self._submit(strided_copy_steps(self.device, self.queue.handle, work), label)

    def elementwise(self, work: Elementwise, label: Label) -> None:
        inputs = [(work.dtype.itemsize,) if address else () for address in (work.a, work.b)]
        self.elementwise_strided(StridedElementwise(work, (work.size,), (work.out_dtype.itemsize,), *inputs), label)

    def elementwise_strided(self, work: StridedElementwise, label: Label) -> None:
        self.queue.submit(elementwise_step(self.device, self.queue.handle, work), label)

    def matmul(self, work: Matmul, label: Label) -> None:
        self._submit(self._blas.steps(work), label)

    def copy_peer(self, work: PeerCopy, label: Label) -> None:
        is_target = work.target_device == self.device.index
        other = self.device.devices[work.source_device if is_target else work.target_device]
        copy = merge_blocks(work.copy)
        if copy.run_count <= _MAX_PEER_RUNS:
            self.device.connect(other)
            other.connect(self.device)
            for target, source in copy.runs():
                sides = (target, work.target_device), (source, work.source_device)
                self.queue.submit(partial(self._gpu.copy_peer, *sides, copy.width, self.queue.handle), label)
            return
        if other.index not in self._helpers:
            self._helpers[other.index] = GpuStream(other, self.queue.report)
        helper = self._helpers[other.index]
        streams = (self, helper) if is_target else (helper, self)
        try:
            queue_staged(*streams, work, partial(self.scratch, "host"), label)
        finally:  # the memory is kept only for as long as this stream's work
            self.wait_peer(helper.record(False), label)

    def record(self, timing: bool) -> GpuEvent:
        return self.queue.record(timing)

    def wait(self, event: GpuEvent, label: Label) -> None:
        self.queue.wait(event, label)

    def wait_peer(self, event: GpuEvent, label: Label) -> None:
        self.device.devices.memory.are_devices_linked = True
        self.queue.wait(event, label)

    def query(self) -> bool:
        is_idle = self.queue.is_idle()
        if not is_idle:
            self._watchdogs.run()
        return is_idle

    def synchronize(self, timeout: float | None, label: Label) -> bool:
        end = self.queue.end_of_work()
        return end is None or end.synchronize(timeout, label)

    def close(self) -> None:
        is_destroyed = False
        try:
            while self._helpers:
                self._helpers.popitem()[1].close()
            if is_destroyed := self.queue.close():
                self._blas.close()
                self._scratch.free_all()
        finally:
            self.device.devices.is_in_use |= not is_destroyed
