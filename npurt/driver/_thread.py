"""Telling npurt which threads belong to a driver."""

from __future__ import annotations

from npurt._threads import this_thread


def mark_driver_thread() -> None:
    """Declare that the calling thread is the driver's own, such as one that runs a stream's work. It does not block.

    The garbage collector can run a user's finalizer on any thread. If that finalizer called npurt here, it could wait
    for the very work that this thread is to do. So npurt refuses its calls, and defers its `free` and `close`.
    """
    this_thread.refusal = (
        "this call comes from a finalizer that runs on one of the driver's threads, where npurt can take only free(), "
        "close() and abort(); make the call from the program's ordinary code"
    )
