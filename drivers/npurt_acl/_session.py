"""ACL's process-wide state: its initialisation, and one context for each device.

The session outlives any one runtime, because ACL is not known to start again once it has been finalised. It may
share the process with torch_npu, so it takes only one reference to each device, and always restores the caller's
context.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from npurt.errors import DriverError, UnsupportedError
from npurt_acl._library import STUB_ADVICE, Libraries

_UNWRITTEN = 0xFFFFFFFF
"""Put in an output parameter before a call, to detect a stub library that succeeds without writing it."""

_lock = threading.Lock()
_session: Session | None = None


def open_session(search_path: str | None) -> Session:
    """Return the process's session, and count one more user. Call its `leave` when done."""
    global _session
    if _session is not None and _session.pid != os.getpid():
        raise DriverError("ACL does not survive fork; start this process with multiprocessing's 'spawn' method")
    with _lock:
        _session = _session or Session(search_path)
        _session.users += 1
        return _session


class Session(Libraries):
    """The libraries, initialised. ACL is finalised at exit, unless it is shared with another library."""

    def __init__(self, search_path: str | None) -> None:
        super().__init__(search_path)
        self.pid = os.getpid()
        self.users = 0
        self.is_in_use = False
        """Whether memory, streams or blocked calls were left behind. The devices must then not be reset."""
        self.is_gone = False
        """Whether another library, which initialised ACL, has finalised it at exit. Calls then do nothing."""
        self._is_exiting = False
        self._contexts: dict[int, Any] = {}
        self._refused: set[str] = set()
        self._peer_access: dict[tuple[int, int], bool] = {}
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

    def offers(self, name: str) -> bool:
        """Return whether the release has an optional function, and the chip has not refused it in `attempt`."""
        return name not in self._refused and self.has(name)

    def attempt(self, name: str, *arguments: Any) -> bool:
        """Call a function that only some chips have, and return false if this one does not."""
        try:
            self.call(name, *arguments)
        except UnsupportedError:
            self._refused.add(name)
            return False
        return True

    @contextlib.contextmanager
    def on(self, device: int) -> Iterator[None]:
        """Make the device current on this thread for the block. Nearly every ACL call needs that.

        A thread that had no context keeps this one, because ACL has no call to unbind it.
        """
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

    def connect(self, device: int, peer: int) -> bool:
        """Let a device reach another's memory, and return whether it can. Access lasts until the device is reset."""
        with self._lock:
            if (device, peer) not in self._peer_access:
                self._peer_access[device, peer] = self._enable_peer_access(device, peer)
            return self._peer_access[device, peer]

    def _enable_peer_access(self, device: int, peer: int) -> bool:
        if not self.has_all(("aclrtDeviceCanAccessPeer", "aclrtDeviceEnablePeerAccess")):
            return False
        with self.on(device), contextlib.suppress(DriverError, UnsupportedError):  # as in a virtual machine
            if self.get("aclrtDeviceCanAccessPeer", "int32_t", device, peer):
                self.call("aclrtDeviceEnablePeerAccess", peer, 0)
                return True
        return False

    def leave(self) -> None:
        """Undo one `open_session`."""
        with _lock:
            self.users -= 1
        self._finalize_if_done()

    def _at_exit(self) -> None:
        """Note that the process is exiting, and probe whether ACL's owner has already finalised it.

        This runs before the runtime's own exit hook, which was registered earlier. So it is usually the last
        `leave` that finalises.
        """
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
        if "torch_npu" in sys.modules:  # its exit hook may be yet to run, and it may have adopted our devices
            return
        while self._contexts:
            self.call("aclrtResetDevice", self._contexts.popitem()[0])
        if self._is_owner and self.has("aclFinalizeReference"):
            self.get("aclFinalizeReference", "uint64_t")  # leaves ACL running for another library that started later
        elif self._is_owner:
            self.call("aclFinalize", tolerate=(self.c.ACL_ERROR_REPEAT_FINALIZE,))
