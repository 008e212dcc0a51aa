"""Every exception and warning of npurt. All exceptions survive pickling.

A bad argument has no class here. It raises a plain `ValueError` or `TypeError`, before anything is queued.
"""

from __future__ import annotations

__all__ = [
    "AbortedError",
    "CaptureError",
    "ClosedError",
    "CommError",
    "CommOrderWarning",
    "CommTimeoutError",
    "ConfigError",
    "ConfigWarning",
    "DeadlockError",
    "DriverError",
    "DryRunWarning",
    "KernelError",
    "MismatchError",
    "NpurtError",
    "NpurtWarning",
    "OutOfMemoryError",
    "PeerError",
    "PortabilityWarning",
    "RaceError",
    "RaceWarning",
    "UninitializedWarning",
    "UnsupportedError",
    "WaitTimeoutError",
]


class NpurtError(RuntimeError):
    """The base class of npurt's own errors."""


class DriverError(NpurtError):
    """A driver could not load, or one of its calls failed.

    Args:
        message: What failed, and what to do about it.
        call: The value of the attribute `call`.
        code: The value of the attribute `code`.
    Attributes:
        call: The name of the vendor's function that failed, or `None` if there is none.
        code: The status code that the vendor's function returned, or `None` if there is none.
    """

    def __init__(self, message: str, *, call: str | None = None, code: int | None = None) -> None:
        super().__init__(message)
        self.call = call
        self.code = code


class UnsupportedError(DriverError, ValueError):
    """The request is well formed, but this driver or chip cannot serve it. Nothing was queued.

    Args:
        message: What is not supported, and what to use in its place.
        call: As for `DriverError`.
        code: As for `DriverError`.
    """


class ConfigError(NpurtError):
    """A setting has a value that npurt cannot use."""


class OutOfMemoryError(NpurtError):
    """An allocation failed even after the cache was emptied. The device is still usable."""


class ClosedError(NpurtError):
    """The object was closed or freed, or belongs to a runtime that has ended."""


class CaptureError(NpurtError):
    """A graph's capture or replay breaks one of the rules for those. The streams stay usable."""


class KernelError(NpurtError):
    """Queued work raised an exception, which is this one's `__cause__`."""


class RaceError(NpurtError):
    """Two accesses to the same bytes, one of them a write, have nothing that orders them."""


class WaitTimeoutError(NpurtError):
    """A wait reached its `timeout=`. The work goes on, and the wait can be repeated."""


class CommError(NpurtError):
    """The base class of errors that finish a communicator. Close it, and make a new one to go on."""


class MismatchError(CommError):
    """Ranks disagree about an operation or about the communicator itself."""


class DeadlockError(CommError):
    """Ranks wait for each other in a cycle."""


class PeerError(CommError):
    """A rank that this one needs has died, failed or left."""


class CommTimeoutError(CommError):
    """A peer did not arrive within the communicator's timeout."""


class AbortedError(CommError):
    """This rank gave the communicator up, by `abort()` or because earlier work failed."""


class NpurtWarning(UserWarning):
    """The base class of npurt's warnings."""


class ConfigWarning(NpurtWarning):
    """A setting is accepted but does not do what it seems to."""


class PortabilityWarning(NpurtWarning):
    """The simulator runs this, but the hardware that it simulates may not."""


class CommOrderWarning(PortabilityWarning):
    """Collectives of two communicators can run at the same time on one device, which can hang hardware."""


class RaceWarning(NpurtWarning):
    """A race under `NPURT_CHECK=warn`, or a change to a list that a queued kernel is to get. The program goes on."""


class UninitializedWarning(NpurtWarning):
    """Work reads device memory that nothing has written."""


class DryRunWarning(NpurtWarning):
    """The host reads values that a dry run never computed, and gets NaN or zero."""
