"""Counters under torch_npu's names."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Counter:
    """A level with its peak and the sums of its rises and falls. It may be one of the parts of a `Total`."""

    __slots__ = ("_at_reset", "allocated", "current", "peak", "total")

    def __init__(self, total: Total | None = None) -> None:
        self.current = self.peak = self.allocated = self._at_reset = 0
        self.total = total or Total()
        self.total.parts.append(self)

    @property
    def freed(self) -> int:
        return self._at_reset + self.allocated - self.current

    def add(self, change: int) -> None:
        total = self.total
        self.current += change
        total.current += change
        if change > 0:
            self.allocated += change
            if self.current > self.peak:
                self.peak = self.current
            if total.current > total.peak:
                total.peak = total.current

    def set(self, level: int) -> None:
        self.add(level - self.current)

    def reset_peak(self) -> None:
        self.peak = self.current

    def reset_accumulated(self) -> None:
        self.allocated, self._at_reset = 0, self.current

    def fields(self) -> dict[str, int]:
        return {"allocated": self.allocated, "current": self.current, "freed": self.freed, "peak": self.peak}


class Total:
    """The sum of some counters. Only its level and peak are kept up to date, and the rest is added up when read."""

    __slots__ = ("current", "parts", "peak")

    def __init__(self) -> None:
        self.current = self.peak = 0
        self.parts: list[Counter] = []

    def reset_peak(self) -> None:
        self.peak = self.current

    def reset_accumulated(self) -> None:
        for part in self.parts:
            part.reset_accumulated()

    def fields(self) -> dict[str, int]:
        allocated, freed = sum(part.allocated for part in self.parts), sum(part.freed for part in self.parts)
        return {"allocated": allocated, "current": self.current, "freed": freed, "peak": self.peak}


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
        self.entries: dict[str, Counter | Total | Timer] = {}
        self.tallies = dict.fromkeys(tallies, 0)

    def counter(self, name: str, total: Total | None = None) -> Counter:
        self.entries[name] = counter = Counter(total)
        return counter

    def total(self, name: str) -> Total:
        """Return the total of that name, made at the first call."""
        total = self.entries.setdefault(name, Total())
        assert isinstance(total, Total)
        return total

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
    """The nine counters that the device keeps for its small pool or its large pool. Their totals are under `all`."""

    def __init__(self, ledger: Ledger, pool: str) -> None:
        def counter(name: str) -> Counter:
            return ledger.counter(f"{name}.{pool}", ledger.total(f"{name}.all"))

        self.allocation = counter("allocation")
        self.allocated_bytes = counter("allocated_bytes")
        self.active = counter("active")
        self.active_bytes = counter("active_bytes")
        self.requested_bytes = counter("requested_bytes")
        self.segment = counter("segment")
        self.reserved_bytes = counter("reserved_bytes")
        self.inactive_split = counter("inactive_split")
        self.inactive_split_bytes = counter("inactive_split_bytes")
