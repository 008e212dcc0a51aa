"""Counters under torch_npu's names."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Counter:
    """A level with its peak and the sums of its rises and falls. Changes also reach `total`."""

    __slots__ = ("allocated", "current", "freed", "peak", "total")

    def __init__(self, total: Counter | None = None) -> None:
        self.current = self.peak = self.allocated = self.freed = 0
        self.total = total

    def add(self, change: int) -> None:
        counter: Counter | None = self
        while counter is not None:
            counter.current += change
            if change < 0:
                counter.freed -= change
            else:
                counter.allocated += change
                if counter.current > counter.peak:
                    counter.peak = counter.current
            counter = counter.total

    def reset_peak(self) -> None:
        self.peak = self.current

    def reset_accumulated(self) -> None:
        self.allocated = self.freed = 0

    def fields(self) -> dict[str, int]:
        return {"allocated": self.allocated, "current": self.current, "freed": self.freed, "peak": self.peak}


class Timer:
    """Durations of calls into the driver, in microseconds."""

    def __init__(self) -> None:
        self.count = self.total = self.min = self.max = 0

    @contextmanager
    def sample(self) -> Iterator[None]:
        start = time.perf_counter_ns()
        yield
        micros = (time.perf_counter_ns() - start) // 1000
        self.count += 1
        self.total += micros
        self.min = min(self.min, micros) if self.min else micros
        self.max = max(self.max, micros)

    def reset_peak(self) -> None:
        self.min = self.max = 0

    def reset_accumulated(self) -> None:
        self.count = self.total = 0

    def fields(self) -> dict[str, int]:
        average = self.total // self.count if self.count else 0
        return {"avg": average, "count": self.count, "max": self.max, "min": self.min, "total": self.total}


class Ledger:
    """Named counters, timers and plain tallies that are reported and reset together."""

    def __init__(self, *tallies: str) -> None:
        self.entries: dict[str, Counter | Timer] = {}
        self.tallies = dict.fromkeys(tallies, 0)

    def counter(self, name: str, total: Counter | None = None) -> Counter:
        self.entries[name] = counter = Counter(total)
        return counter

    def timer(self, name: str) -> Timer:
        self.entries[name] = timer = Timer()
        return timer

    def reset_peaks(self) -> None:
        for entry in self.entries.values():
            entry.reset_peak()

    def reset_accumulated(self) -> None:
        for entry in self.entries.values():
            entry.reset_accumulated()
        self.tallies = dict.fromkeys(self.tallies, 0)

    def flat(self) -> dict[str, int]:
        return self.tallies | {
            f"{name}.{field}": value for name, entry in self.entries.items() for field, value in entry.fields().items()
        }


class PoolStats:
    """The nine counters that the device keeps for its small pool, its large pool and both."""

    def __init__(self, ledger: Ledger, pool: str, totals: PoolStats | None = None) -> None:
        def counter(name: str) -> Counter:
            return ledger.counter(f"{name}.{pool}", getattr(totals, name, None))

        self.allocation = counter("allocation")
        self.allocated_bytes = counter("allocated_bytes")
        self.active = counter("active")
        self.active_bytes = counter("active_bytes")
        self.requested_bytes = counter("requested_bytes")
        self.segment = counter("segment")
        self.reserved_bytes = counter("reserved_bytes")
        self.inactive_split = counter("inactive_split")
        self.inactive_split_bytes = counter("inactive_split_bytes")
