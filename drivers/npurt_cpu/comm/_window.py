"""Windows: device memory that peers write into directly, and the doorbell that wakes a rank which waits on it."""

from __future__ import annotations

import contextlib
import select
import time
from collections.abc import Callable, Sequence

from npurt.driver import DriverWindow, FlagWaitLabel, Label, format_callers
from npurt.errors import CommError, DeadlockError
from npurt_cpu import _system
from npurt_cpu.comm._deadlock import DeadlockDetector
from npurt_cpu.comm._endpoint import CHECK_INTERVAL_SECONDS, Endpoint
from npurt_cpu.comm._exit_reason import ExitReason
from npurt_cpu.comm._local_waits import FlagWait
from npurt_cpu.comm._reduce import Vector
from npurt_cpu.memory import Memory, Region

_MAX_POLL_SECONDS = 0.02
"""The longest sleep of a wait. It must poll, because a stop rings no doorbell and another waiter may take a ring."""
_CLOSED_PEER_GRACE_SECONDS = 2.0
"""How long a wait goes on after a peer that it needs has closed normally, since the host may be about to stop it."""

_open: set[CpuWindow] = set()
"""Keeps open windows alive. The collector would otherwise close their sockets if it found the owner in a cycle."""


class CpuWindow(DriverWindow):
    """One rank's window, with writable mappings of its peers' windows. It is usable after `connect`.

    The doorbell is a socket pair. The owner polls one end, and the other travels with the region to every peer.
    """

    def __init__(self, endpoint: Endpoint, memory: Memory, nbytes: int, detector: DeadlockDetector) -> None:
        self._detector = detector
        self._endpoint = endpoint
        self._memory = memory
        self._doorbell_receiver, doorbell = _system.socket_pair()
        try:
            self.region = memory.open_window(nbytes, doorbell)
        except BaseException:
            self._doorbell_receiver.close()
            doorbell.close()
            raise
        _open.add(self)
        self.address = self.region.start
        self._ranks: Sequence[tuple[Region, int]] = ()

    def connect(self, ranks: Sequence[tuple[Region, int]]) -> None:
        """Complete the window with every rank's region, and the offset at which that rank's window starts in it."""
        self._ranks = ranks
        self.sizes = [region.nbytes for region, _ in ranks]

    def memory(self, rank: int) -> Vector:
        region, offset = self._ranks[rank]
        return region.bytes[offset : offset + region.nbytes]

    def note(self, rank: int) -> Vector:
        """Return the last byte of the rank's region, which lies in the padding after its window."""
        return self._ranks[rank][0].bytes[-1:]

    def signal(self, rank: int) -> None:
        # The socket call is also a memory barrier. ARM needs one between writing the data and writing its flag.
        doorbell = self._ranks[rank][0].doorbell
        assert doorbell is not None
        try:
            _system.send(doorbell, b"!")
        except BlockingIOError:  # the peer will wake, but a failed call may be no barrier, so make one that succeeds
            self._drain_doorbell()
            self.signal(self._endpoint.rank)
        except ConnectionError:  # the peer has closed its window
            pass

    def wait(self, ready: Callable[[], bool], missed: Callable[[set[int]], set[int]], label: Label) -> None:
        try:
            self._wait(ready, missed, label)
        finally:
            self._detector.end_flag_wait()

    def _wait(self, ready: Callable[[], bool], missed: Callable[[set[int]], set[int]], label: Label) -> None:
        endpoint = self._endpoint
        poller = select.poll()
        poller.register(self._doorbell_receiver, select.POLLIN)
        since, absent_since, interval = time.monotonic(), None, 0.001
        searched, exits = since, 0
        while not ready():
            if poller.poll(interval * 1000):
                self._drain_doorbell()
                if time.monotonic() - since < _MAX_POLL_SECONDS:
                    continue
            interval = min(interval * 2, _MAX_POLL_SECONDS)
            exit_reasons, now = endpoint.mailbox.poll_exits(), time.monotonic()
            if ready():
                break
            if endpoint.error is not None:
                raise endpoint.error
            has_news = len(exit_reasons) > exits  # a peer may have left because it found a deadlock
            absent = missed(set(exit_reasons)) if exit_reasons else set()
            if any(exit_reasons[rank].kind == "closed" for rank in absent):
                self._detector.end_flag_wait()  # the departure is the cause, and will end this wait
            elif now - since >= CHECK_INTERVAL_SECONDS and (has_news or now - searched >= CHECK_INTERVAL_SECONDS):
                searched, exits = now, len(exit_reasons)
                wait = FlagWait(endpoint, label, _explain(label)[0], since, now)
                if cycle := self._detector.find_flag_deadlock(wait, refresh=has_news):
                    causes = [sentence for sentence in _explain(label)[1] if "only slow" not in sentence]
                    raise endpoint.fail(DeadlockError("\n".join([cycle, *causes])))
            for reason in exit_reasons.values():
                if reason.kind != "closed":
                    raise self._fail(label, reason)
            if absent:
                absent_since = absent_since or now
                if now - absent_since > _CLOSED_PEER_GRACE_SECONDS:
                    raise self._fail(label, exit_reasons[min(absent)])
            if now - since > endpoint.member.timeout:
                raise self._fail(label, None)
        self._drain_doorbell()  # this is the memory barrier between seeing a flag and reading its data

    def _fail(self, label: Label, reason: ExitReason | None) -> CommError:
        """End the communicator because a peer has left for `reason` or, without one, because the wait timed out."""
        awaited, advice = _explain(label)
        callers = format_callers(label.site)
        if reason is None:
            return self._endpoint.time_out(label, awaited, callers, advice)
        return self._endpoint.fail_because(reason, label, f"{callers}\n    waiting for {awaited}")

    def _drain_doorbell(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._doorbell_receiver.recv(1):
                pass

    def close(self) -> None:
        _open.discard(self)
        self._doorbell_receiver.close()
        self._memory.close_window(self.region)
        self._ranks = ()


def _explain(label: Label) -> tuple[str, Sequence[str]]:
    """Return what a wait still lacks, and any advice."""
    return label.explain() if isinstance(label, FlagWaitLabel) else ("its peers' flags", ())
