"""A device's memory as a table for people."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from npurt.config import format_size
from npurt.memory._usage import Usage

_ROWS: dict[str, tuple[str, Callable[[int], str]]] = {
    "Allocated memory": ("allocated_bytes", format_size),
    "Active memory (with pending)": ("active_bytes", format_size),
    "Requested memory": ("requested_bytes", format_size),
    "Reserved memory": ("reserved_bytes", format_size),
    "Non-releasable memory": ("inactive_split_bytes", format_size),
    "Allocations": ("allocation", str),
    "Segments": ("segment", str),
}
_COLUMNS = {
    "current": "all.current",
    "small pool": "small_pool.current",
    "large pool": "large_pool.current",
    "peak": "all.peak",
    "total allocated": "all.allocated",
    "total freed": "all.freed",
}


def summarize_memory(title: str, stats: Mapping[str, int], usage: Usage) -> str:
    """Lay out the statistics, then why free memory is not reused, and the call stacks that hold the most."""

    def row(heading: str, cells: Sequence[str]) -> str:
        return f"{heading:<28}" + "".join(f"{cell:>17}" for cell in cells)

    lines = [title, row("", list(_COLUMNS))]
    for heading, (name, write) in _ROWS.items():
        lines.append(row(heading, [write(stats[f"{name}.{field}"]) for field in _COLUMNS.values()]))
    lines.append(f"Out-of-memory errors: {stats['num_ooms']}, retries: {stats['num_alloc_retries']}")
    if usage.fragmented:
        lines.append(usage.describe_fragments())
    if any(usage.cached):
        lines.append(f"Each stream reuses only its own cache, until empty_cache(): {usage.describe_streams()}")
    if usage.holders:
        lines += ["Largest holders:", *usage.describe_holders(5)]
    return "\n".join(lines)
