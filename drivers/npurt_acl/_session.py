"""ACL's process-wide state: its initialisation, and one context for each device.

It outlives any one runtime, since ACL is not known to start again once finalised. It may share the process
with torch_npu, so it takes one reference to each device and always restores the caller's context.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from npurt.errors import DriverError
from npurt_acl._library import STUB_ADVICE, Libraries

_UNWRITTEN = 0xFFFFFFFF

_lock = threading.Lock()
_session: Session | None = None


def open_session(search_path: str | None) -> Session:
    """Return the session, with one more user. Call its `leave` when done."""
    global _session
    if _session is not None and _session.pid != os.getpid():
        raise DriverError("ACL does not survive fork; start this process with multiprocessing's 'spawn' method")
    with _lock:
        _session = _session or Session(search_path)
        _session.users += 1
        return _session


class Session(Libraries):
    def __init__(self, search_path: str | None) -> None:
        super().__init__(search_path)
        self.pid = os.getpid()
        self.users = 0
        self.is_in_use = False
        """Whether memory or streams were left behind, which a reset would pull away."""
        self.is_gone = False
        """Whether whoever initialised ACL has finalised it, at exit, so that nothing is left to call."""
        self._is_exiting = False
        self._contexts: dict[int, Any] = {}
        self._is_owner = not self.call("aclInit", self.ffi.NULL, tolerate=(self.c.ACL_ERROR_REPEAT_INITIALIZE,))
        atexit.register(self._at_exit)

    def device_count(self) -> int:
        count = self.ffi.new("uint32_t *", _UNWRITTEN)
        if self.call("aclrtGetDeviceCount", count, tolerate=(self.c.ACL_ERROR_RT_NO_DEVICE,)):
            return 0
        if count[0] == _UNWRITTEN:
            raise DriverError(f"{self.paths['runtime']} reports success without doing anything: {STUB_ADVICE}")
        return int(count[0])

    def call(self, name: str, *arguments: Any, tolerate: tuple[int, ...] = ()) -> int:
        return 0 if self.is_gone else super().call(name, *arguments, tolerate=tolerate)

    @contextlib.contextmanager
    def on(self, device: int) -> Iterator[None]:
        """Make the device current on this thread, as nearly every call needs, for the block."""
        previous = self._current_context()
        try:
            if device not in self._contexts:
                self._open_device(device)
            if previous != self._contexts[device]:
                self.call("aclrtSetCurrentContext", self._contexts[device])
            yield
        finally:
            if previous and previous != self._contexts.get(device):
                self.call("aclrtSetCurrentContext", previous)

    def _current_context(self) -> Any:
        context = self.ffi.new("aclrtContext *")
        self.call("aclrtGetCurrentContext", context, tolerate=(self.c.ACL_ERROR_RT_CONTEXT_NULL,))
        return context[0]

    def _open_device(self, device: int) -> None:
        with self._lock:
            if device not in self._contexts:
                self.call("aclrtSetDevice", device)
                try:
                    self._contexts[device] = self.get("aclrtGetCurrentContext", "aclrtContext")
                except DriverError:
                    self.call("aclrtResetDevice", device)
                    raise

    def leave(self) -> None:
        with _lock:
            self.users -= 1
        self._finalize_if_done()

    def _at_exit(self) -> None:
        """This runs before the runtime's own exit hook, which was registered earlier."""
        if self.pid == os.getpid():
            self._is_exiting = True
            try:
                for device in [] if self._is_owner else list(self._contexts)[:1]:
                    with self.on(device):
                        self.device_count()
            except DriverError:
                self.is_gone = True
            self._finalize_if_done()

    def _finalize_if_done(self) -> None:
        if not self._is_exiting or self.users or self.is_in_use:
            return
        while self._contexts:
            self.call("aclrtResetDevice", self._contexts.popitem()[0])
        if self._is_owner and self.has("aclFinalizeReference"):
            self.get("aclFinalizeReference", "uint64_t")  # spares a torch_npu that came later
        elif self._is_owner:
            self.call("aclFinalize", tolerate=(self.c.ACL_ERROR_REPEAT_FINALIZE,))
