"""Where a device's reserved memory is, so that a report can tell real use from fragmentation and stranded cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from npurt.config import format_size
from npurt.driver import Site, format_callers, format_site
from npurt.memory._blocks import FREE, PENDING, USED, Pool, StreamProgress

_Stack = tuple[Site, str]
"""A site, with its callers as text. A `CallStack` alone would compare as its innermost line."""


class Usage:
    """The bytes of some pools, by what keeps them from serving a new allocation."""

    def __init__(self, pools: Iterable[Pool], *, is_expandable: bool) -> None:
        self.holders: Counter[_Stack] = Counter()
        """The bytes of live arrays, by the stack that allocated them."""
        self.pending = 0
        self.fragmented = 0
        """The free bytes in segments that are partly in use, and so cannot go back to the driver."""
        self.largest_fragment = 0
        self.splitters: Counter[_Stack] = Counter()
        """The fragmented bytes, by the stack of the largest array in their segment."""
        self.cached: Counter[StreamProgress | None] = Counter()
        """All free bytes, by the stream that alone can reuse them."""
        for pool in pools:
            for first in pool.segments.values():
                blocks = list(first.onwards())
                free = [block.size for block in blocks if block.state is FREE]
                used = [(block.size, _stack(block.site)) for block in blocks if block.state is USED and block.site]
                for size, stack in used:
                    self.holders[stack] += size
                self.pending += sum(block.size for block in blocks if block.state is PENDING)
                if free:
                    self.cached[pool.stream] += sum(free)
                if free and len(blocks) > 1 and not is_expandable:
                    self.fragmented += sum(free)
                    self.largest_fragment = max(self.largest_fragment, *free)
                    if used:
                        self.splitters[max(used)[1]] += sum(free)

    def stranded(self, stream: StreamProgress | None) -> int:
        """Return the free bytes that an allocation on `stream` cannot use, since they are in another stream's pools."""
        return self.cached.total() - self.cached[stream]

    def describe_fragments(self) -> str:
        worst = [
            f"; {format_size(size)} of it is beside the array from {_write(stack, 4)}"
            for stack, size in self.splitters.most_common(1)
        ]
        return (
            f"{format_size(self.fragmented)} is free but fragmented: it lies in segments that are partly in use, in "
            f"pieces of at most {format_size(self.largest_fragment)}{''.join(worst)}"
        )

    def describe_streams(self, skip: object = ()) -> str:
        """List the streams with the most cached memory, other than `skip`."""
        ranked = [(stream, size) for stream, size in self.cached.most_common() if stream is not skip]
        parts = [f"{format_size(size)} {_pool_name(stream)}" for stream, size in ranked[:3]]
        if ranked[3:]:
            parts.append(f"{format_size(sum(size for _, size in ranked[3:]))} on {len(ranked[3:])} more streams")
        return ", ".join(parts)

    def describe_holders(self, count: int) -> list[str]:
        return [f"{format_size(size):>14}  {_write(stack, 18)}" for stack, size in self.holders.most_common(count)]


def _stack(site: Site) -> _Stack:
    return site, format_callers(site, 0)


def _write(stack: _Stack, indent: int) -> str:
    return format_site(stack[0]) + stack[1].replace("\n", "\n" + " " * indent)


def _pool_name(stream: StreamProgress | None) -> str:
    if stream is None:
        return "for allocations without stream="
    if stream.is_captured:
        return f"kept for {'a' if stream.is_open else 'a closed'} graph of stream {stream.name!r}"
    return f"on {'stream' if stream.is_open else 'closed stream'} {stream.name!r}"
