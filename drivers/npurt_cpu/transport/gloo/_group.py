"""A Gloo process group of npurt's own, behind calls that do not block. torch.distributed does not know of it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch.distributed import AllToAllOptions, ProcessGroupGloo, Store

from npurt.driver import mark_driver_thread
from npurt_cpu.comm import Vector
from npurt_cpu.transport.gloo._mailbox import TcpMailbox
from npurt_cpu.transport.gloo._rendezvous import CONNECT_SECONDS

_NEVER = timedelta(days=3650)
"""Gloo's timeout for a transfer. The communicator's own is kept by the operation that waits."""
_DATA_TAG, _UNUSED_TAG = 0, 1
_STOP_SECONDS = 2.0


class GlooRequest:
    """A call in progress. It ends by setting `done` or, if Gloo fails it, `error`."""

    def __init__(self) -> None:
        self.done = threading.Event()
        self.error: str | None = None
        self.failed_at = 0.0

    def fail(self, error: Exception) -> None:
        self.failed_at, self.error = time.monotonic(), str(error)[:500]


class _Waiter:
    """A thread that makes Gloo's blocking calls, in order. Gloo cannot be polled for a send or a receive."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], object], GlooRequest] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="npurt gloo", daemon=True)
        self.thread.start()

    def submit(self, call: Callable[[], object]) -> GlooRequest:
        request = GlooRequest()
        self._calls.put((call, request))
        return request

    def stop(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        mark_driver_thread()
        for call, request in iter(self._calls.get, None):
            try:
                call()
                request.done.set()
            except Exception as error:
                request.fail(error)
            del call  # it holds a staging buffer


class _MailboxStore(Store):  # type: ignore[misc]
    """The store through which Gloo's ranks learn each other's addresses. It needs no server, and no port."""

    def __init__(self, mailbox: TcpMailbox) -> None:
        super().__init__()
        self._mailbox = mailbox

    def set(self, key: str, value: bytes) -> None:
        self._mailbox.share_entry(key, bytes(value))

    def get(self, key: str) -> bytes:
        while key not in self._mailbox.store_entries:
            if self._mailbox.has_left:
                raise RuntimeError("this rank has given up joining")
            time.sleep(0.001)
        return self._mailbox.store_entries[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class GlooGroup:
    """One rank's Gloo connections, which listen only on `host`. It is usable once `connected` is done."""

    def __init__(self, mailbox: TcpMailbox, rank: int, size: int, host: str) -> None:
        self._peers = [peer for peer in range(size) if peer != rank]
        self._store = _MailboxStore(mailbox)
        self._backend: Any = None
        # A send ends only when its peer receives, so waiting for one must not hold up this rank's receives.
        self._sends, self._others = _Waiter(), _Waiter()
        self.connected = self._others.submit(partial(self._connect, rank, size, host))

    def _connect(self, rank: int, size: int, host: str) -> None:
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(hostname=host, lazy_init=False)]
        options._threads, options._timeout = 1, timedelta(seconds=CONNECT_SECONDS)
        self._backend = ProcessGroupGloo(self._store, rank, size, options)

    def send(self, data: Vector, peer: int) -> GlooRequest:
        return self._start(self._sends, self._backend.send, [torch.from_numpy(data)], peer, _DATA_TAG)

    def recv(self, out: Vector, peer: int) -> GlooRequest:
        return self._start(self._others, self._backend.recv, [torch.from_numpy(out)], peer, _DATA_TAG)

    def all_to_all(self, data: Vector, send_sizes: list[int], out: Vector, recv_sizes: list[int]) -> GlooRequest:
        options = AllToAllOptions()
        options.timeout = _NEVER
        arguments = torch.from_numpy(out), torch.from_numpy(data), recv_sizes, send_sizes, options
        return self._start(self._others, self._backend.alltoall_base, *arguments)

    def _start(self, waiter: _Waiter, function: Callable[..., Any], *arguments: object) -> GlooRequest:
        try:
            return waiter.submit(partial(function(*arguments).wait, _NEVER))
        except RuntimeError as error:  # the connection has closed already
            request = GlooRequest()
            request.fail(error)
            return request

    def close(self) -> None:
        """Fail the calls in progress, and end the threads. One that left Gloo while Python exits would abort it."""
        waiters = (self._sends, self._others)
        for waiter in waiters:
            waiter.stop()
        for waiter in waiters:
            waiter.thread.join(0.05)
            if waiter.thread.is_alive():
                self._break_connections()
                waiter.thread.join(_STOP_SECONDS)
        self._backend = None

    def _break_connections(self) -> None:
        """Gloo has no abort, but a receive that times out closes every connection, and fails all that waits on them."""
        if self._backend is not None:
            for peer in self._peers:
                with contextlib.suppress(RuntimeError):
                    unsent = torch.frombuffer(bytearray(1), dtype=torch.uint8)
                    self._backend.recv([unsent], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
