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
from npurt.driver.support import poll
from npurt.errors import DriverError, NpurtError
from npurt_acl._device import GRACE_SECONDS, AclDevice

CALLBACK_TASKS = 3
"""A callback notifies the host, waits for the subscription's one event, and resets that event."""
_IDLE_MS = 100
"""How long the thread waits in ACL before it checks whether it should stop."""


class CallbackThread:
    """The thread that runs one stream's host functions. The stream's device must be current for calls to it."""

    def __init__(self, device: AclDevice, stream: Any, name: str, on_failure: FailureHandler) -> None:
        self.is_spent = False
        """Whether functions were dropped. One that returns after an abort sets the event for the next, which then
        would not hold its stream. So the stream needs a new subscription."""
        self._error: DriverError | None = None
        """Why the thread could not fetch work from ACL. The stream's next call raises it."""
        self._device = device
        self._stream = stream
        self._on_failure = on_failure
        self._keys = itertools.count(1)
        self._pending: dict[int, tuple[Callable[[], object], Label, bool]] = {}
        """The functions that are yet to run, and whether they repeat, by the key that ACL passes to the callback."""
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

    def launch(self, function: Callable[[], object], label: Label, *, repeats: bool = False) -> None:
        """Queue `function`. The stream's later work waits until it has returned. A captured one `repeats`."""
        acl, key = self._device.acl, next(self._keys)
        self._pending[key] = (function, label, repeats)
        try:
            acl.call("aclrtLaunchCallback", self._entry, acl.pointer(key), acl.c.ACL_CALLBACK_BLOCK, self._stream)
        except NpurtError:
            del self._pending[key]
            raise

    def raise_error(self) -> None:
        """Raise the thread's own error, once."""
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def forget_pending(self) -> None:
        """Drop the functions that have not begun. The thread goes on answering their callbacks."""
        self.is_spent = True
        self._pending.clear()

    def stop(self) -> bool:
        """End the thread of an idle stream and unsubscribe it. Return false if it is stuck in the user's function."""
        if not (self.is_spent or self._device.acl.is_gone):  # a last callback wakes the thread, which saves its timeout
            self.launch(self._is_stopped.set, Label("close", ("", 0, "")))
            self._thread.join(10 * GRACE_SECONDS)
            if self._thread.is_alive():  # it must go on serving, or unsubscribing would never return
                return False
        if not poll(self.halt, GRACE_SECONDS):
            return False
        self.unsubscribe()
        return True

    def halt(self) -> bool:
        """Tell the thread to end, and return whether it has. It does not block."""
        self._is_stopped.set()
        return not self._thread.is_alive()

    def unsubscribe(self) -> None:
        """End the subscription. ACL waits here, with no timeout, for every callback that is still on the stream."""
        self._device.acl.call("aclrtUnSubscribeReport", self._thread.ident, self._stream)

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
                self._error = error
                self._is_stopped.wait(_IDLE_MS / 1000)

    def _run(self, argument: Any) -> None:
        """The callback that ACL calls. An exception cannot cross C, so it goes to the failure handler."""
        key = self._device.acl.address(argument)
        if (task := self._pending.get(key)) is not None:
            function, label, repeats = task
            if not repeats:
                self._pending.pop(key, None)
            try:
                function()
            except BaseException as error:
                self._on_failure(label, error)
