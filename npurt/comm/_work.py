"""The handle to transfers that run on a communicator's own stream."""

from __future__ import annotations

from npurt.engine import FailureCursor, RecordedEvent, host_query, host_wait, stream_wait
from npurt.runtime import NotPicklable, Stream, as_timeout, resolve_stream


class Work(NotPicklable):
    """A handle to the transfers of `isend`, `irecv` or `batch_isend_irecv`.

    They run on their communicator's own stream, so other streams must `wait` before they use the arrays. Dropping the
    handle does not cancel them.

    Example:
        >>> def exchange(comm):
        ...     x, y, peer = comm.device.full(1, comm.rank), comm.device.empty(1), 1 - comm.rank
        ...     work = comm.batch_isend_irecv(sends=[(x, peer)], recvs=[(y, peer)])
        ...     local = ops.multiply(x, 10)  # this overlaps with the transfers
        ...     work.wait()
        ...     return ops.add(local, y).numpy().tolist()
        >>> npurt.spawn(exchange, 2, mode="thread")
        [[1.0], [10.0]]
    """

    __slots__ = ("__weakref__", "_later_failures", "_recorded")

    def __init__(self, recorded: RecordedEvent, later_failures: FailureCursor) -> None:
        self._recorded = recorded
        self._later_failures = later_failures

    def __repr__(self) -> str:
        return f"<npurt.Work on {self._recorded.timestamp.stream}>"

    def wait(self, stream: Stream | None = None) -> None:
        """Make the work queued on a stream from now on wait for the transfers. The host does not block.

        Args:
            stream: The stream that waits. By default, the device's default stream.

        Raises:
            UnsupportedError: `stream` is of another device, and the driver has no waits between devices.
            ClosedError: `stream` is closed.
        """
        device = self._recorded.timestamp.stream.device if stream is None else None
        stream_wait(resolve_stream("Work.wait", stream, (), device), self._recorded)

    def query(self) -> bool:
        """Test whether the transfers are done, without blocking.

        Returns:
            Whether they are. `True` orders the program's later calls after them, as `synchronize` does.

        Raises:
            NpurtError: The transfers failed, or were skipped behind an earlier failure. Every call raises it again.
        """
        is_done = host_query(*self._recorded)
        if is_done:
            self._check()
        return is_done

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the transfers are done.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            WaitTimeoutError: The timeout passed. The transfers go on, and the wait can be repeated.
            NpurtError: The transfers failed, or were skipped behind an earlier failure. Every call raises it again.
        """
        host_wait("Work.synchronize", *self._recorded, as_timeout(timeout))
        self._check()

    def _check(self) -> None:
        """Raise if the transfers failed or were skipped.

        A stream raises a failure only once. A `Work` raises it at every wait, since its data never arrived.
        """
        self._later_failures.raise_if_skipped(self._recorded.timestamp)
