"""The checker's findings in words."""

from __future__ import annotations

from npurt.debug.checker._history import Access, Birth
from npurt.driver import Label, format_site
from npurt.engine._allocation import Allocation, Span
from npurt.engine._stream_state import Lane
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


def _place(lane: Lane | None, beside: Lane | None = None) -> str:
    if lane is None:
        return "the host"
    return str(lane) if beside is not None and beside.device is not lane.device else f"stream {lane.name!r}"


def _deed(label: Label, is_write: bool, place: str) -> str:
    return f"{label} {'writes' if is_write else 'reads'} it on {place}"


def _fix(lane: Lane | None, other: Lane) -> str:
    if lane is None or lane.device is not other.device:
        how = "work.synchronize()" if other.is_hidden else "its synchronize(), or an event's"
        return f"wait on the host for {_place(other, lane)} first, with {how}"
    if lane.is_hidden:
        return f"pass {_place(other)} as stream=, or a stream that has waited for it"
    how = "work.wait(stream)" if other.is_hidden else "stream.wait(other_stream) or stream.wait(event)"
    return f"make {_place(lane)} wait for {_place(other)} first, with {how}"


def race(label: Label, lane: Lane | None, is_write: bool, span: Span, other: Access, start: int, end: int) -> RaceError:
    place = _place(other.lane, lane)
    lines = [
        f"race on {(lane or other.lane).device.describe()}: nothing orders two accesses to the same memory",
        f"memory:  {describe_range(span.owner.get(), start, end, span.dtype.itemsize)}",
    ]
    if isinstance(other, Birth):
        lines.append(f"earlier: {other.label} on {place} counts as a write there")
        lines += [
            f"         it reuses the array allocated at {format_site(site)}, and "
            f"{_deed(access.label, access.is_write, _place(access.lane))}"
            for low, high, (access, site) in other.remnants
            if low < end and start < high
        ][:1]
    else:
        lines.append(f"earlier: {_deed(other.label, other.is_write, place)}")
    lines += [
        f"now:     {_deed(label, is_write, _place(lane, other.lane))}",
        f"fix:     {_fix(lane, other.lane)}",
    ]
    return RaceError("\n  ".join(lines))


def hidden_write(read: Access, memory: str, view: str) -> RaceError:
    lines = [
        f"race on {read.lane.device.describe()}: pinned memory changed while queued work was to read it",
        f"memory:  {memory}",
        f"earlier: {_deed(read.label, False, _place(read.lane))}",
        f"then:    the host wrote it through a view, the latest of which was taken at {view}",
        f"fix:     {_fix(None, read.lane)}; or use a new pinned array for each upload",
    ]
    return RaceError("\n  ".join(lines))


def unwritten(label: Label, lane: Lane, span: Span, start: int, end: int) -> str:
    memory = describe_range(span.owner.get(), start, end, span.dtype.itemsize)
    return (
        f"{label} on {_place(lane)} of {lane.device.describe()} reads memory that nothing has written: {memory}. "
        "Fresh memory is not zero; use zeros(), or write it first"
    )


def unordered_collectives(label: Label, lane: Lane, other: Access) -> str:
    return (
        f"on {lane.device.describe()}, {other.label} on {_place(other.lane)} and {label} on {_place(lane)} are "
        "collectives of different communicators, and nothing orders them. Hardware may hang if ranks start them "
        "in different orders; queue both on one stream, or make one stream wait for the other"
    )
