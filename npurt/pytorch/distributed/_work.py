"""The handle that each call of a process group returns."""

from __future__ import annotations

import datetime
import os
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from npurt.driver import Label
from npurt.engine import call_site
from npurt.errors import WaitTimeoutError
from npurt.pytorch._streams import current, get_stream

if TYPE_CHECKING:
    from npurt.pytorch.distributed._channel import Channel


class Work(dist.Work):
    """All that a channel has queued so far. As in torch_npu, waiting holds back the current stream and not the host."""

    def __init__(self, channel: Channel, results: list[Any], *, is_barrier: bool = False) -> None:
        super().__init__()
        self._channel, self._results, self._is_barrier = channel, results, is_barrier
        self._end = channel.stream.record()
        self._future: Any = None

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        current.raise_deferred()
        stream = get_stream(self._channel.device).stream
        stream.wait(self._end)
        if timeout:
            self._check_ends_within(timeout.total_seconds())
        if self._is_barrier:
            stream.device.synchronize()
        elif "1" in (os.environ.get("HCCL_BLOCKING_WAIT"), os.environ.get("TORCH_HCCL_BLOCKING_WAIT")):
            self._end.synchronize()
        return True

    def _check_ends_within(self, seconds: float) -> None:
        """Block, but order nothing: torch_npu may not block here, so no program may rely on it."""
        label, recorded = Label("Work.wait", call_site()), self._end._recorded
        self._channel.stream._state.check_not_capturing("Work.wait with a timeout")
        if recorded is not None and not recorded.event.synchronize(seconds, label):
            raise WaitTimeoutError(f"{label} timed out after {seconds:g} s on {self._channel}; the work goes on")

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return self._end.query()

    def is_success(self) -> bool:
        self._end.query()  # which raises a failure
        return True

    def result(self) -> list[Any]:
        return self._results

    def get_future(self) -> Any:
        """Return a future that is complete already, with an event that torch makes its users' streams wait for."""
        if self._future is None:
            device, (number, stream) = self._channel.device, self._channel.future_stream
            stream.stream.wait(self._end)
            future = torch.futures.Future(devices=[torch.device("npu", device)])
            previous, current.stream_ids[device] = current.stream_ids[device], number
            try:
                future.set_result(self._results)
            finally:
                current.stream_ids[device] = previous
            self._future = future
        return self._future
