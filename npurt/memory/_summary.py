"""A device's memory as a table for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from npurt.config import format_size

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


def summarize_memory(title: str, stats: Mapping[str, int], segments: Sequence[Mapping[str, Any]]) -> str:
    """Lay out the statistics, followed by the lines of the program that hold the most memory."""

    def row(heading: str, cells: Sequence[str]) -> str:
        return f"{heading:<28}" + "".join(f"{cell:>17}" for cell in cells)

    lines = [title, row("", list(_COLUMNS))]
    for heading, (name, write) in _ROWS.items():
        lines.append(row(heading, [write(stats[f"{name}.{field}"]) for field in _COLUMNS.values()]))
    lines.append(f"Out-of-memory errors: {stats['num_ooms']}, retries: {stats['num_alloc_retries']}")
    holders: Counter[str] = Counter()
    for segment in segments:
        for block in segment["blocks"]:
            for frame in block["frames"]:
                holders[f"{frame['filename']}:{frame['line']}"] += block["size"]
    if holders:
        lines.append("Largest holders:")
        lines += [f"{format_size(size):>14}  {site}" for site, size in holders.most_common(5)]
    return "\n".join(lines)
