"""Running host functions in stream order.

`aclrtLaunchHostFunc` has one thread for a whole device, so a slow function there would stall those of other
streams. Each stream that runs host functions therefore gets a thread of its own, through the older
`aclrtLaunchCallback`.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import Any

from npurt.driver import FailureHandler, Label, mark_driver_thread
from npurt.errors import DriverError
from npurt_acl._device import AclDevice

_IDLE_MS = 100
"""How long the thread waits in ACL before it checks whether it should stop."""


class CallbackThread:
    """The thread that runs one stream's host functions. The stream's device must be current for calls to it."""

    def __init__(self, device: AclDevice, stream: Any, name: str, on_failure: FailureHandler) -> None:
        self.error: DriverError | None = None
        """Why the thread could not fetch work from ACL. The stream's next call raises it."""
        self._device = device
        self._stream = stream
        self._on_failure = on_failure
        self._keys = itertools.count(1)
        self._pending: dict[int, tuple[Callable[[], object], Label]] = {}
        """The functions that have not run yet, by the key that ACL passes back as the callback's argument."""
        self._entry = device.acl.ffi.callback("void(void *)", self._run)
        self._is_subscribed = threading.Event()
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._serve, name=f"npurt {name} (device {device.index})", daemon=True)
        self._thread.start()
        try:
            device.acl.call("aclrtSubscribeReport", self._thread.ident, stream)
        except BaseException:
            self._is_stopped.set()
            raise
        finally:
            self._is_subscribed.set()
            if self._is_stopped.is_set():
                self._thread.join()

    def launch(self, function: Callable[[], object], label: Label) -> None:
        """Queue `function`. The stream's later work waits until it has returned."""
        acl, key = self._device.acl, next(self._keys)
        self._pending[key] = (function, label)
        try:
            acl.call("aclrtLaunchCallback", self._entry, acl.pointer(key), acl.c.ACL_CALLBACK_BLOCK, self._stream)
        except DriverError:
            del self._pending[key]
            raise

    def forget_pending(self) -> None:
        """Drop the functions that have not run, as after an abort of the stream."""
        self._pending.clear()

    def stop(self, *, is_idle: bool) -> None:
        """End the thread and unsubscribe it. On an idle stream a last callback wakes it, which saves its timeout."""
        acl = self._device.acl
        try:
            if is_idle and not acl.is_gone:
                self.launch(self._is_stopped.set, Label("close", ("", 0, "")))
                self._thread.join(10)
        finally:
            self.halt()
            acl.call("aclrtUnSubscribeReport", self._thread.ident, self._stream)

    def halt(self) -> None:
        """End the thread without calling ACL. A thread that is stuck in the user's function is left behind."""
        if not self._is_stopped.is_set():
            self._is_stopped.set()
            self._thread.join(10 * _IDLE_MS / 1000)
        self.forget_pending()

    def _serve(self) -> None:
        mark_driver_thread()
        acl = self._device.acl
        self._is_subscribed.wait()
        while not self._is_stopped.is_set() and not acl.is_gone:
            try:
                with acl.on(self._device.index):
                    while not self._is_stopped.is_set() and not acl.is_gone:
                        acl.call("aclrtProcessReport", _IDLE_MS, tolerate=(acl.c.ACL_ERROR_RT_REPORT_TIMEOUT,))
            except DriverError as error:
                self.error = error
                self._is_stopped.wait(_IDLE_MS / 1000)

    def _run(self, argument: Any) -> None:
        """The callback that ACL calls. An exception cannot cross C, so it goes to the failure handler."""
        task = self._pending.pop(self._device.acl.address(argument), None)
        if task is not None:
            try:
                task[0]()
            except BaseException as error:
                self._on_failure(task[1], error)
