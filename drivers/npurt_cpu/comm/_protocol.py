"""The protocol by which ranks match their calls, before a transport moves the data.

A collective begins with every rank sending its header to every other, so each sees a mismatch for itself. A send
posts an offer and waits for a receipt, which the receiver posts once it has fetched the data. A send therefore
waits for its receive at every size, as it does on Ascend.
"""

from __future__ import annotations

import functools
import itertools
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from npurt.driver import Collective, DriverComm, Label, Transfer, format_callers
from npurt.errors import AbortedError, CommError, MismatchError
from npurt_cpu._graph import RecordingStream
from npurt_cpu._stream import CpuStream, Fault
from npurt_cpu.comm._calls import Unfinished, operands_of
from npurt_cpu.comm._deadlock import DeadlockDetector
from npurt_cpu.comm._endpoint import OFFER, RECEIPT, ROUND, Endpoint
from npurt_cpu.comm._exit_reason import ExitReason
from npurt_cpu.comm._mismatch import Header, check_collective, disagreement
from npurt_cpu.comm.first_contact import RankWatcher
from npurt_cpu.memory import Memory

_NO_VALUES = False
"""What a send offers in a dry run, if its array was never computed."""


def _partly_dry(label: Label) -> MismatchError:
    return MismatchError(f"{label}: only some of the ranks make a dry run; set NPURT_CPU_DRY alike on all")


@functools.lru_cache(maxsize=1024)
def _contents(size: int, dtype: np.dtype[Any], capture: int) -> str:
    """Describe a buffer in words. The result is cached because `dtype.name` is slow."""
    return f"{size} x {dtype.name}" + (f", from capture {capture}" if capture else "")


class CpuComm(DriverComm):
    """One rank of a communicator. A subclass for each transport moves the data.

    The public methods only queue work. The abstract ones run on the stream's thread, one operation at a time.
    """

    def __init__(self, endpoint: Endpoint, memory: Memory, detector: DeadlockDetector) -> None:
        self._endpoint = endpoint
        self._memory = memory
        self._detector = detector
        self._is_closed = False
        self.watcher: RankWatcher | None = None
        self._peer_names = [endpoint.group.format_ranks([rank]) for rank in range(endpoint.member.size)]

    @property
    def error(self) -> CommError | None:  # type: ignore[override]
        return self._endpoint.error

    @abstractmethod
    def _run_collective(self, work: Collective, label: Label) -> None:
        """Run a collective to its end. It must begin with `_exchange_headers`."""

    @abstractmethod
    def _offer(self, transfer: Transfer) -> object:
        """Make a send's data available without blocking, and return what the receiver needs to fetch it."""

    @abstractmethod
    def _fetch(self, transfer: Transfer, offered: Any) -> None:
        """Fill a receive's buffer, given what `_offer` returned on the sender. The two are known to match."""

    def _borrows_sender_core(self, transfer: Transfer) -> bool:
        """Return whether the receiver copies with a second thread, so that the sender should sleep and not spin."""
        return False

    def collective(self, stream: CpuStream, work: Collective, label: Label) -> None:
        run = partial(self._run_collective, work, label)
        self._submit(stream, self.watcher.collective(stream, work, label, run) if self.watcher else run, label)

    def transfer(self, stream: CpuStream, transfers: Sequence[Transfer], label: Label) -> None:
        self.dry_transfer(stream, transfers, label, None)

    def dry_collective(self, stream: CpuStream, work: Collective, label: Label, has_values: list[bool]) -> None:
        run = partial(self._run_dry_collective, work, label, has_values)
        self._submit(stream, self.watcher.collective(stream, work, label, run) if self.watcher else run, label)

    def dry_transfer(
        self, stream: CpuStream, transfers: Sequence[Transfer], label: Label, has_values: list[bool] | None
    ) -> None:
        run = partial(self._run_transfers, transfers, label, has_values)
        self._submit(stream, self.watcher.transfer(stream, transfers, label, run) if self.watcher else run, label)

    def abort(self, reason: str) -> None:
        self._endpoint.leave("failed", reason)

    def close(self) -> None:
        endpoint = self._endpoint
        endpoint.leave("closed", "closed the communicator, or ended, without making the matching call")
        self._detector.remove(endpoint)
        self._is_closed = True
        if not endpoint.operations:  # otherwise `_finish` closes it after the last operation
            endpoint.mailbox.close()

    def _submit(self, stream: CpuStream, operation: Callable[[], None], label: Label) -> None:
        """Queue an operation on a stream, and list it in the endpoint until it has finished or been skipped."""
        endpoint, run, skip = self._endpoint, partial(self._run, operation, label), partial(self._skip, label)
        if isinstance(stream, RecordingStream):
            stream.enlist_at_replay(self._enlist, label)
            stream.submit(run, label, skip)
            return
        self._detector.note_user(stream.device)
        entry, before = (stream, label), stream.queued
        try:
            endpoint.operations.append(entry)
            stream.submit(run, label, skip)
        except BaseException:  # Ctrl-C may arrive before or after the task is queued
            if stream.queued == before and entry in endpoint.operations:
                endpoint.operations.remove(entry)
            raise

    def _enlist(self, stream: CpuStream, labels: Sequence[Label]) -> None:
        self._detector.note_user(stream.device)
        self._endpoint.operations.extend(zip(itertools.repeat(stream), labels))

    def _run(self, operation: Callable[[], None], label: Label) -> None:
        """Run an operation. Any failure ends the communicator, because its ranks are then out of step."""
        endpoint = self._endpoint
        try:
            if endpoint.error is not None:
                raise endpoint.error
            operation()
        except CommError as error:
            raise endpoint.fail(error) from None
        except BaseException as error:
            endpoint.leave("failed", f"failed in {label}: {type(error).__name__}: {error}")
            raise
        finally:
            self._finish()

    def _skip(self, label: Label, fault: Fault) -> None:
        """End the communicator because its stream skipped an operation, for which peers would otherwise wait."""
        cause = f"{fault.label} raised {fault.kind.__name__}: {fault.text}"
        text = f"{self._endpoint} skipped {label}, since {cause}"
        if callers := format_callers(label.site):
            text += f"\n  the skipped {label.name}:{callers}"
        self._endpoint.fail(
            AbortedError(f"the communicator was aborted: {text}"), ExitReason.of(fault.kind, fault.text, text)
        )
        self._finish()

    def _finish(self) -> None:
        endpoint = self._endpoint
        endpoint.last_finished = time.monotonic()
        endpoint.operations.popleft()
        if self._is_closed and not endpoint.operations:
            endpoint.mailbox.close()

    def _exchange_headers(
        self,
        signature: str,
        label: Label,
        data: object = None,
        counts: tuple[Sequence[int], Sequence[int]] = ((), ()),
    ) -> list[Header]:
        """Begin a collective: exchange headers with every peer, and return all of them in rank order.

        Raises:
            MismatchError: A peer called another collective, passed other arguments, or is sending to this rank.
        """
        endpoint = self._endpoint
        calls = endpoint.calls
        own = Header(signature, calls.refer(label, label.site, operands_of(label)), data, *counts)
        endpoint.broadcast(own)
        rounds, offers = endpoint.received[ROUND], endpoint.received[OFFER]
        while late := [peer for peer in endpoint.peers if not rounds[peer]]:
            for peer in late:
                if offers[peer]:
                    raise disagreement({endpoint.rank: own, peer: Header(*offers[peer][0])}, calls)
            endpoint.wait(late)
        headers = [
            own if peer == endpoint.rank else Header(*received.popleft()) for peer, received in enumerate(rounds)
        ]
        check_collective(headers, calls)
        endpoint.flush()
        return headers

    def _run_dry_collective(self, work: Collective, label: Label, has_values: list[bool]) -> None:
        headers = self._exchange_headers(work.signature, label, has_values[0], (work.send_counts, work.recv_counts))
        if not all(isinstance(header.data, bool) for header in headers):
            raise _partly_dry(label)
        has_values[0] = all(header.data for header in headers)
        if has_values[0]:
            self._run_collective(work, label)

    def _run_transfers(self, transfers: Sequence[Transfer], label: Label, has_values: list[bool] | None) -> None:
        """Run a batch of sends and receives to its end. `has_values` is `None` unless this is a dry run.

        All sends are offered first, and receives are served as their offers arrive, so no transfer of the batch can
        block another.
        """
        endpoint = self._endpoint
        rank, received = endpoint.rank, endpoint.received
        calls, operands = endpoint.calls, operands_of(label)
        sends: dict[int, list[int]] = {}  # by peer, as indices into `transfers`
        receives: dict[int, deque[int]] = {}  # likewise, but only those still to do
        lends_core = transfers[0].is_send and self._borrows_sender_core(transfers[0])

        def contents(index: int) -> str:
            # An operand has the user's dtype, even where the transfer is of bytes.
            capture = operands[index].capture if operands else 0
            return _contents(transfers[index].size, (operands or transfers)[index].dtype, capture)

        def header(index: int, data: object = None) -> Header:
            transfer, own = transfers[index], operands[index : index + 1]
            verb, text = "send to" if transfer.is_send else "recv from", contents(index)
            signature = f"{verb} {self._peer_names[transfer.peer]} of {text}"
            call = calls.refer(label, own[0].site if own else label.site, own, transfer.peer)
            return Header(signature, call, data, contents=text)

        def remaining() -> list[int]:
            unreceived = (indices[len(received[RECEIPT][peer]) :] for peer, indices in sends.items())
            return sorted(itertools.chain(*unreceived, *receives.values()))

        def unfinished() -> Unfinished:
            return Unfinished.of_transfers(label, transfers, remaining(), endpoint.group)

        for index, transfer in enumerate(transfers):
            if transfer.is_send:
                offered = self._offer(transfer) if has_values is None or has_values[index] else _NO_VALUES
                endpoint.mailbox.post([transfer.peer], (OFFER, rank, header(index, offered)))
                sends.setdefault(transfer.peer, []).append(index)
            else:
                receives.setdefault(transfer.peer, deque()).append(index)
        while True:
            late = [peer for peer, indices in sends.items() if len(received[RECEIPT][peer]) < len(indices)]
            for peer, waiting in receives.items():
                while waiting and received[OFFER][peer]:
                    index, offer = waiting.popleft(), Header(*received[OFFER][peer].popleft())
                    if offer.contents != contents(index):
                        raise disagreement({rank: header(index), peer: offer}, calls)
                    calls.resolve(peer, offer.call)
                    if offer.data is not _NO_VALUES:
                        self._fetch(transfers[index], offer.data)
                    elif has_values is None:
                        raise _partly_dry(label)
                    else:
                        has_values[index] = False
                    endpoint.mailbox.post([peer], (RECEIPT, rank, None))
                if waiting:
                    late.append(peer)
            if not late:
                break
            for peer in late:
                if received[ROUND][peer]:
                    own = next(index for index in remaining() if transfers[index].peer == peer)
                    raise disagreement({rank: header(own), peer: Header(*received[ROUND][peer][0])}, calls)
            endpoint.wait(late, spin=not lends_core, unfinished=unfinished)
        for peer in sends:
            received[RECEIPT][peer].clear()
        endpoint.flush()
