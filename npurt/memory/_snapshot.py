"""Segments and history in the format of PyTorch's memory viewer."""

from __future__ import annotations

import os
import pickle
from collections import deque
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from npurt._outputs import OutputKind, check_output
from npurt.driver import CallStack, Site
from npurt.memory._blocks import FREE, HOLE, USED, Block, Pool


class History:
    """A ring of the latest allocator events. Off until it is given a length."""

    def __init__(self) -> None:
        self.entries: deque[dict[str, Any]] = deque(maxlen=0)
        self.is_on = False

    def restart(self, max_entries: int) -> None:
        self.entries = deque(maxlen=max_entries)
        self.is_on = max_entries > 0

    def note(self, action: str, pool: Pool, size: int, site: Site | None = None, **details: int) -> None:
        if self.is_on:
            entry = {"action": action, "size": size, "stream": _stream(pool), "pool_id": (0, 0)}
            self.entries.append({**entry, **details, "frames": _frames(site)})

    def note_block(self, action: str, block: Block) -> None:
        self.note(action, block.pool, block.requested, block.site, addr=block.address)


def write_snapshot(path: str | os.PathLike[str], snapshot: dict[str, Any]) -> None:
    """Write a snapshot, whose first key is "segments", unless the file holds something of another kind."""
    check_output(path, OutputKind("a memory snapshot", rb"\x80[\x02-\x05](\x95.{8})?\}.{2,8}segments"))
    with open(os.fspath(path), "wb") as file:
        pickle.dump(snapshot, file, protocol=4)


def describe_segments(device: int, pools: Iterable[Pool], is_expandable: bool) -> list[dict[str, Any]]:
    """List the segments by address. Each backed run of an expandable segment counts as one."""
    segments = [
        _describe(device, list(run), is_expandable)
        for pool in pools
        for first in pool.segments.values()
        for is_hole, run in groupby(first.onwards(), lambda block: block.state is HOLE)
        if not is_hole
    ]
    return sorted(segments, key=lambda segment: segment["address"])


def _describe(device: int, blocks: list[Block], is_expandable: bool) -> dict[str, Any]:
    pool = blocks[0].pool
    return {
        "device": device,
        "address": blocks[0].address,
        "total_size": sum(block.size for block in blocks),
        "allocated_size": sum(block.size for block in blocks if block.state is USED),
        "active_size": sum(block.size for block in blocks if block.state is not FREE),
        "requested_size": sum(block.requested for block in blocks),
        "stream": _stream(pool),
        "segment_type": "small" if pool.is_small else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": is_expandable,
        "frames": [],
        "blocks": [
            {
                "address": block.address,
                "size": block.size,
                "requested_size": block.requested,
                "state": block.state.value,
                "frames": _frames(block.site),
            }
            for block in blocks
        ],
    }


def _stream(pool: Pool) -> int:
    return 0 if pool.stream is None else pool.stream.serial


def _frames(site: Site | None) -> list[dict[str, Any]]:
    sites = () if site is None else (site, *site.callers) if isinstance(site, CallStack) else (site,)
    return [{"filename": file, "line": line, "name": function} for file, line, function in sites]
