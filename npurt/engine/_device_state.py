"""The engine's record of one device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from npurt._threads import critical, uninterruptible
from npurt.driver import Driver, warn_at
from npurt.engine._call_site import call_site
from npurt.engine._stream_state import StreamState
from npurt.errors import PortabilityWarning, UnsupportedError

if TYPE_CHECKING:
    from npurt.engine._runtime import Runtime


class DeviceState:
    """One device of a runtime, with its streams. It starts no thread and takes no memory until it is used."""

    def __init__(self, runtime: Runtime, index: int) -> None:
        self.runtime = runtime
        self.index = index
        self.info = runtime.driver.device_info(index)
        self._streams: dict[StreamState, None] = {}
        self.public_device: object = None
        """The one `npurt.Device` that stands for this state."""
        self._default_stream: StreamState | None = None
        self._supported: set[tuple[str, np.dtype[Any], str | None]] = set()

    def default_stream(self) -> StreamState:
        """Return the stream for work that names none."""
        return self._default_stream or self._create_default_stream()

    @critical
    def _create_default_stream(self) -> StreamState:
        with self.runtime.lock:
            if self._default_stream is None:
                self._default_stream = self.create_stream("default")
            return self._default_stream

    @critical
    def create_stream(self, name: str | None) -> StreamState:
        self.runtime.is_used = True
        return self._add_stream(self.runtime.driver, name)

    @uninterruptible
    def _add_stream(self, driver: Driver, name: str | None) -> StreamState:
        stream = StreamState(self, driver, name)
        self._streams[stream] = None
        return stream

    def streams(self) -> list[StreamState]:
        """Return the open streams, and the closed ones from which a device-wide wait still has something to learn."""
        return list(self._streams)

    def forget_stream(self, stream: StreamState) -> None:
        self._streams.pop(stream, None)

    def describe(self) -> str:
        """Name the device, with its rank in the job of its oldest open communicator."""
        ranks = [comm.job_rank for comm in list(self.runtime.communicators) if comm.device is self]
        return f"device {self.index} (rank {ranks[0]})" if ranks else f"device {self.index}"

    def check_chip(self, name: str, operation: str, dtype: np.dtype[Any], reduction: str | None = None) -> None:
        """Refuse what the device's chip cannot do or, on the generic simulator, warn about it once.

        `name` is the user's call, and `operation` is what the driver interface calls the work.
        """
        key = (operation, dtype, reduction)
        if key in self._supported or self.info.chip is None:
            return
        refusal = self.info.chip.refusal(operation, dtype.name, reduction)
        if refusal is not None and not self.info.advisory:
            raise UnsupportedError(f"{name}: {refusal}")
        with self.runtime.lock:
            if refusal is not None and refusal not in self.runtime.portability_warnings:
                warn_at(call_site(), f"{name} runs on this simulator, but {refusal}", PortabilityWarning)
                self.runtime.portability_warnings.add(refusal)
        self._supported.add(key)
