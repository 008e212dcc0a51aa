"""The checker's findings in words."""

from __future__ import annotations

from npurt.debug.checker._access import Access, AccessedRange, AllocationWrite
from npurt.driver import Label, Site, format_site
from npurt.engine import Allocation, Span, StreamState
from npurt.errors import RaceError


def describe_range(allocation: Allocation, start: int, end: int, itemsize: int = 1) -> str:
    low, high = start - allocation.address, end - allocation.address
    is_whole = itemsize > 1 and low % itemsize == high % itemsize == 0
    elements = f" (elements [{low // itemsize}:{high // itemsize}])" if is_whole else ""
    kind = "pinned array" if allocation.device is None else "array"
    return (
        f"bytes [{low}:{high}]{elements} of the {allocation.nbytes}-byte {kind} allocated at "
        f"{format_site(allocation.site)}"
    )


def _place(stream: StreamState | None, beside: StreamState | None = None) -> str:
    if stream is None:
        return "the host"
    return str(stream) if beside is not None and beside.device is not stream.device else f"stream {stream.name!r}"


def _describe_access(label: Label, is_write: bool, place: str) -> str:
    return f"{label} {'writes' if is_write else 'reads'} it on {place}"


def _fix(stream: StreamState | None, other: StreamState) -> str:
    if stream is None or stream.device is not other.device:
        how = "work.synchronize()" if other.is_hidden else "its synchronize(), or an event's"
        return f"wait on the host for {_place(other, stream)} first, with {how}"
    if stream.is_hidden:
        return f"pass {_place(other)} as stream=, or a stream that has waited for it"
    how = "work.wait(stream)" if other.is_hidden else "stream.wait(other_stream) or stream.wait(event)"
    return f"make {_place(stream)} wait for {_place(other)} first, with {how}"


def race(
    label: Label,
    stream: StreamState | None,
    is_write: bool,
    span: Span,
    earlier: AccessedRange,
    reused: tuple[AccessedRange, Site] | None,
) -> RaceError:
    """Describe a race. `reused` is the last access to the same bytes through a freed array, and that array's site."""
    other = earlier.access
    place = _place(other.stream, stream)
    lines = [
        f"race on {(stream or other.stream).device.describe()}: nothing orders two accesses to the same memory",
        f"memory:  {describe_range(span.allocation, earlier.start, earlier.end, span.itemsize)}",
    ]
    if isinstance(other, AllocationWrite):
        lines.append(f"earlier: {other.label} on {place} counts as a write there")
    else:
        lines.append(f"earlier: {_describe_access(other.label, earlier.is_write, place)}")
    if reused is not None:
        (_, _, previous, was_write), site = reused
        lines.append(
            f"         it reuses the array allocated at {format_site(site)}, and "
            f"{_describe_access(previous.label, was_write, _place(previous.stream))}"
        )
    lines += [
        f"now:     {_describe_access(label, is_write, _place(stream, other.stream))}",
        f"fix:     {_fix(stream, other.stream)}",
    ]
    return RaceError("\n  ".join(lines))


def hidden_write(read: Access, memory: str, view: str) -> RaceError:
    lines = [
        f"race on {read.stream.device.describe()}: pinned memory changed while queued work was to read it",
        f"memory:  {memory}",
        f"earlier: {_describe_access(read.label, False, _place(read.stream))}",
        f"then:    the host wrote it through a view, the latest of which was taken at {view}",
        f"fix:     {_fix(None, read.stream)}; or use a new pinned array for each upload",
    ]
    return RaceError("\n  ".join(lines))


def unwritten(label: Label, stream: StreamState, span: Span, start: int, end: int) -> str:
    memory = describe_range(span.allocation, start, end, span.itemsize)
    return (
        f"{label} on {_place(stream)} of {stream.device.describe()} reads memory that nothing has written: {memory}. "
        "Fresh memory is not zero; use zeros(), or write it first"
    )


def unordered_collectives(label: Label, stream: StreamState, other: Access) -> str:
    return (
        f"on {stream.device.describe()}, {other.label} on {_place(other.stream)} and {label} on {_place(stream)} are "
        "collectives of different communicators, and nothing orders them. Hardware may hang if ranks start them "
        "in different orders; queue both on one stream, or make one stream wait for the other"
    )
