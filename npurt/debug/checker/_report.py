"""The checker's findings in words."""

from __future__ import annotations

import math

from npurt.debug.checker._access import Access, AccessedRange, AllocationWrite
from npurt.driver import Capability, CommLabel, Label, Site, format_callers, format_site
from npurt.engine import Allocation, Footprint, GraphLabel, Span, StreamState, wording
from npurt.errors import RaceError

_INDENT = 11
"""The column at which a report's entries begin."""


def describe_range(allocation: Allocation, start: int, end: int, itemsize: int = 1) -> str:
    low, high = start - allocation.address, end - allocation.address
    is_whole = itemsize > 1 and low % itemsize == high % itemsize == 0
    elements = f" (elements [{low // itemsize}:{high // itemsize}])" if is_whole else ""
    kind = f"pinned {wording.array}" if allocation.device is None else wording.array
    return (
        f"bytes [{low}:{high}]{elements} of the {allocation.nbytes}-byte {kind} allocated at "
        f"{format_site(allocation.site)}{format_callers(allocation.site, _INDENT + 2)}"
    )


def _place(stream: StreamState | None, beside: StreamState | None = None) -> str:
    if stream is None:
        return "the host"
    return str(stream) if beside is not None and beside.device is not stream.device else f"stream {stream.name!r}"


def _describe_access(label: Label, is_write: bool, place: str, address: int | None = None, array: str = "") -> str:
    """Describe an access with its call stack. For a batch or a replay, name the part that holds `address`."""
    entries = [
        f", in its {operand.name} at {format_site(operand.site)}"
        for operand in (label.operands if isinstance(label, CommLabel) and address is not None else ())
        if operand.name == ("recv" if is_write else "send")
        and operand.site != label.site
        and 0 <= (address or 0) - operand.address < math.prod(operand.shape) * operand.dtype.itemsize
    ]
    entries += [
        f", in its captured {operation.label}"
        for operation in (label.captured if isinstance(label, GraphLabel) and address is not None else ())
        for span in (operation.writes if is_write else operation.reads)
        if span.footprint.overlaps(Footprint.between(address or 0, (address or 0) + 1))
    ]
    verb = "writes" if is_write else "reads"
    return f"{label} {verb} it on {place}{''.join(entries[:1])}{array}{format_callers(label.site, _INDENT + 2)}"


def _fix(stream: StreamState | None, other: StreamState) -> str:
    if stream is None or (stream.device is not other.device and not _can_wait_for_peer(stream)):
        how = wording.wait_for_work_on_host if other.is_hidden else wording.wait_on_host
        return f"wait on the host for {_place(other, stream)} first, with {how}"
    if stream.is_hidden:
        return wording.order_work_after.format(stream=_place(other))
    how = wording.wait_for_work if other.is_hidden else wording.wait_for_stream
    return f"make {_place(stream, other)} wait for {_place(other, stream)} first, with {how}"


def _can_wait_for_peer(stream: StreamState) -> bool:
    return not stream.is_hidden and Capability.PEER_ACCESS in stream.runtime.driver.capabilities


def race(
    label: Label,
    stream: StreamState | None,
    is_write: bool,
    span: Span,
    earlier: AccessedRange,
    reused: tuple[AccessedRange, Site] | None,
    wait: tuple[Label, str] | None,
) -> RaceError:
    """Describe a race.

    `reused` is the last access to the same bytes through a freed array, and that array's site. `wait` is one that
    failed to order the two accesses, and why.
    """
    other = earlier.access
    place = _place(other.stream, stream)
    lines = [
        f"race on {(stream or other.stream).device.describe()}: nothing orders two accesses to the same memory",
        f"memory:  {describe_range(span.allocation, earlier.start, earlier.end, span.itemsize)}",
    ]
    if isinstance(other, AllocationWrite):
        lines.append(
            f"earlier: {other.label} on {place} counts as a write there{format_callers(other.label.site, _INDENT + 2)}"
        )
    else:
        lines.append(f"earlier: {_describe_access(other.label, earlier.is_write, place, earlier.start)}")
    if reused is not None:
        (_, _, previous, was_write, _), site = reused
        lines.append(
            f"         it reuses the {wording.array} allocated at {format_site(site)}, and "
            f"{_describe_access(previous.label, was_write, _place(previous.stream))}"
        )
    array = f", through a {span.describe()} {wording.array}"
    lines.append(f"now:     {_describe_access(label, is_write, _place(stream, other.stream), earlier.start, array)}")
    if wait is not None:
        lines.append(f"note:    the {wait[0]} {wait[1]}{format_callers(wait[0].site, _INDENT + 2)}")
    lines.append(f"fix:     {_fix(stream, other.stream)}")
    is_partial = earlier.end - earlier.start < span.allocation.nbytes
    if is_partial and any(each.name.startswith("kernel ") for each in (label, other.label)):
        lines.append("         or, if the kernel leaves those bytes alone, pass it a view or x.only(rows)")
    return RaceError("\n  ".join(lines))


def hidden_write(read: Access, memory: str, view: Site) -> RaceError:
    lines = [
        f"race on {read.stream.device.describe()}: pinned memory changed while queued work was to read it",
        f"memory:  {memory}",
        f"earlier: {_describe_access(read.label, False, _place(read.stream))}",
        f"then:    the host wrote it through a view, the latest of which was taken at {format_site(view)}"
        + format_callers(view, _INDENT + 2),
        f"fix:     {_fix(None, read.stream)}; or use a new pinned {wording.array} for each upload",
    ]
    return RaceError("\n  ".join(lines))


def unwritten(label: Label, stream: StreamState, span: Span, start: int, end: int) -> str:
    memory = describe_range(span.allocation, start, end, span.itemsize)
    lines = [
        f"{label} on {_place(stream)} of {stream.device.describe()} reads memory that nothing has written"
        + format_callers(label.site, _INDENT + 2),
        f"memory:  {memory}",
        "fix:     fresh memory is not zero; use zeros(), or write it first",
    ]
    return "\n  ".join(lines)


def unordered_collectives(label: Label, stream: StreamState, other: Access) -> str:
    return (
        f"on {stream.device.describe()}, {other.label} on {_place(other.stream)} and {label} on {_place(stream)} are "
        "collectives of different communicators, and nothing orders them. Hardware may hang if ranks start them "
        "in different orders; queue both on one stream, or make one stream wait for the other"
    )
