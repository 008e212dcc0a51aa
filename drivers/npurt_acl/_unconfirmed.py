"""Finding the operation to blame for a failure on the device."""

from __future__ import annotations

from collections.abc import Callable

from npurt.driver import FailureHandler, Label
from npurt.errors import AbortedError, CommError, CommTimeoutError, DriverError, NpurtError
from npurt_acl._session import Session


class UnconfirmedWork:
    """The operations of one stream that ACL has not yet reported free of errors.

    ACL reports a task's failure only when its stream is synchronized, and does not say which task failed. So a failure
    is reported against the first of them.
    """

    def __init__(self, acl: Session, stream_name: str, on_failure: FailureHandler) -> None:
        self.first: Label | None = None
        self.count = 0
        """How often `add` has been called."""
        self._acl = acl
        self._stream_name = stream_name
        self._on_failure = on_failure
        self._communicators: set[Callable[[CommError], None]] = set()

    def add(self, label: Label, fail_communicator: Callable[[CommError], None] | None = None) -> None:
        """Note an operation. A communicator's comes with the function that finishes that communicator."""
        self.count += 1
        self.first = self.first or label
        if fail_communicator is not None:
            self._communicators.add(fail_communicator)

    def confirm(self, count: int) -> None:
        """Forget the operations, unless more have come since `count` was read."""
        if count == self.count:
            self.first, self._communicators = None, set()

    def describe(self) -> str:
        first = self.first
        return "" if first is None else f"{first} on stream {self._stream_name!r}"

    def fail(self, error: NpurtError, running: Label | None = None) -> Callable[[], None]:
        """Report `error` against `running`, or else against the first operation.

        Return a function that finishes the communicators with operations here, whose ranks may now be out of step.
        """
        first, communicators, c = running or self.first, list(self._communicators), self._acl.c
        timeouts = (c.ACL_ERROR_RT_WAIT_TIMEOUT, c.ACL_ERROR_RT_TASK_TIMEOUT, c.ACL_ERROR_RT_FFTS_PLUS_TIMEOUT)
        if communicators and isinstance(error, DriverError) and error.code in timeouts:
            error = CommTimeoutError(f"HCCL stopped waiting for a peer: {error}")
        if first is not None:
            self._on_failure(first, error)
        self.first, self._communicators = None, set()

        def finish_communicators() -> None:
            reason = f"the communicator was aborted, because stream {self._stream_name!r} failed at or after {first}"
            for fail in communicators:
                fail(error if isinstance(error, CommTimeoutError) else AbortedError(f"{reason}: {error}"))

        return finish_communicators

    def report(self, error: DriverError) -> None:
        """Take the error that a synchronize has returned. It is raised here only if there is nothing to blame."""
        if self.first is None:
            raise error
        error.args = (f"{error}; ACL does not say which task failed, so it is the one below or a later one",)
        self.fail(error)()
