"""Large copies out of a peer's memory, which borrow the sender's core.

One thread cannot saturate the memory bus. The sender may not help, because ranks never write each other's
memory, so it sleeps and the receiver starts a second thread. Both sides ask `uses_two_threads`.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import numpy as np

from npurt.driver import mark_driver_thread
from npurt_cpu import _system
from npurt_cpu.comm import Vector

_MIN_BYTES = 4 << 20
"""The smallest copy that is worth starting a thread for."""
_CORES = _system.usable_cores()


def uses_two_threads(nbytes: int, size: int, *, receivers: int) -> bool:
    """Return whether each of `receivers`, among `size` ranks, copies a sender's `nbytes` with two threads.

    That needs a core for every rank but the sleeping sender, and one more for each receiver.
    """
    return nbytes >= _MIN_BYTES and (size - 1) + receivers <= _CORES


def copy(target: Vector, source: Vector, *, two_threads: bool) -> None:
    """Copy bytes, on request with half of them in a second thread."""
    if two_threads:
        half = target.size // 128 * 64  # on a cache line
        helper = threading.Thread(target=_copy_on_helper, args=(target[half:], source[half:]), daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter exits
            helper.start()
            target[:half] = source[:half]
            helper.join()
            return
    target[:] = source


def _copy_on_helper(target: np.ndarray[Any, Any], source: np.ndarray[Any, Any]) -> None:
    mark_driver_thread()
    target[:] = source
