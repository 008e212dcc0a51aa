"""Reading a trace in Chrome's JSON format, ours or another tool's, one event at a time."""

from __future__ import annotations

import gzip
import io
import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from npurt.debug.trace._file import FORMAT, VERSION, Event
from npurt.debug.trace._timeline import ANNOTATION, ARRIVAL, COMMUNICATION

_T = TypeVar("_T")

_LOOKAHEAD = 1 << 22
"""How many characters one event may have, and how many may come before `traceEvents`."""
_SPACE = re.compile(r"[ \t\r\n]*")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_BAD_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)


class Slice(NamedTuple):
    """One operation in a trace, with its times in microseconds."""

    name: str
    start: float
    end: float
    is_communication: bool
    source: str = ""


class Track(NamedTuple):
    """The operations of one stream in a trace."""

    process: str
    stream: str
    slices: list[Slice]


class _NewerVersion(Exception):
    """The trace has a later format than this release knows."""


def read_trace(path: str) -> list[Track]:
    """Return a trace's tracks in rank order. Raise `ValueError` for a file that is not a trace."""
    return read_events(path, _tracks)


def read_events(path: str, consume: Callable[[Iterator[Event]], _T]) -> _T:
    """Return what `consume` makes of a trace's events. If it trips over one, the file counts as no trace."""
    try:
        with open(path, "rb") as file:
            data: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            with io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), "surrogatepass") as text:
                return consume(_events(_JsonStream(text)))
    except _NewerVersion as error:
        raise ValueError(f"{path} has trace format {error}, and this npurt reads up to {VERSION}; upgrade it") from None
    except (*_MALFORMED, *_BAD_GZIP) as error:
        raise ValueError(
            f"{path} is not a trace ({type(error).__name__}: {error!s:.200}); make one with `npurt run --trace FILE`"
        ) from None


class _JsonStream:
    """JSON text that is parsed value by value, with only a window of it in memory."""

    def __init__(self, file: io.TextIOBase) -> None:
        self._file = file
        self._decode = json.JSONDecoder().raw_decode
        self._window = ""
        self._index = 0
        self._dropped = 0
        self._has_more = True

    @property
    def offset(self) -> int:
        return self._dropped + self._index

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        if self._has_more and len(self._window) - self._index < _LOOKAHEAD:
            more = self._file.read(2 * _LOOKAHEAD)
            self._has_more = len(more) == 2 * _LOOKAHEAD
            self._window, self._index, self._dropped = self._window[self._index :] + more, 0, self.offset
        space = _SPACE.match(self._window, self._index)
        assert space is not None  # the pattern takes any text
        self._index = space.end()
        if self._has_more and self._index == len(self._window):
            raise ValueError(f"there is only white space before character {self.offset}")
        return self._window[self._index : self._index + 1]

    def accept(self, character: str) -> bool:
        """Pass over `character` if it is next, and return whether it was."""
        is_next = self.peek() == character
        self._index += is_next
        return is_next

    def expect(self, character: str) -> None:
        if not self.accept(character):
            found = repr(self.peek()) if self.peek() else "the end of the file"
            raise ValueError(f"expected {character!r} at character {self.offset}, but found {found}")

    def value(self) -> Any:
        self.peek()
        try:
            value, self._index = self._decode(self._window, self._index)
        except json.JSONDecodeError:
            raise ValueError(f"the value at character {self.offset} is malformed, cut short or too long") from None
        return value


def _events(stream: _JsonStream) -> Iterator[Event]:
    """Yield the events of either form of the format: an array of them, or an object with `traceEvents`."""
    if stream.peek() == "[":
        yield from _array(stream, may_be_unclosed=True)
        if stream.peek():
            raise ValueError(f"more follows the events, at character {stream.offset}")
        return
    whole = _skip_to_events(stream)
    count = 0
    try:
        for event in _array(stream, may_be_unclosed=False):
            count += 1
            yield event
    except ValueError:
        if count < whole:  # after that many comes a write that was cut short, or that is still going on
            raise


def _skip_to_events(stream: _JsonStream) -> float:
    """Read an object up to its `traceEvents`, and return how many of those our header vouches for, or infinity."""
    whole = math.inf
    stream.expect("{")
    while stream.offset < _LOOKAHEAD and stream.peek() == '"':
        key = stream.value()
        stream.expect(":")
        if key == "traceEvents":
            return whole
        value = stream.value()
        if key == "otherData" and isinstance(value, dict) and value.get("format") == FORMAT:
            if value["version"] > VERSION:
                raise _NewerVersion(value["version"])
            whole = value["events"]
        stream.accept(",")
    raise ValueError(f"there is no traceEvents in the first {stream.offset} characters")


def _array(stream: _JsonStream, *, may_be_unclosed: bool) -> Iterator[Event]:
    stream.expect("[")
    while not stream.accept("]"):
        yield stream.value()
        has_comma = stream.accept(",")
        if may_be_unclosed and not stream.peek():
            return
        if not has_comma:
            stream.expect("]")
            return


def _tracks(events: Iterable[Event]) -> list[Track]:
    metadata: dict[tuple[str, Any, Any], Any] = {}
    slices: dict[tuple[Any, Any], list[Slice]] = defaultdict(list)
    begun: dict[tuple[Any, Any], list[Event]] = defaultdict(list)

    def add(event: Event, duration: float) -> None:
        start, category = float(event["ts"]), event.get("cat")
        if not (math.fabs(start) < 1e18 and 0 <= duration < 1e18):
            raise ValueError(f"an event starts at {start} and lasts {duration}")
        if category not in (ANNOTATION, ARRIVAL):
            entry = Slice(str(event["name"]), start, start + duration, category == COMMUNICATION)
            slices[event["pid"], event["tid"]].append(entry)

    for event in events:
        phase = event["ph"]
        if phase == "M":
            tid = event.get("tid") if event["name"] == "thread_name" else None
            metadata[event["name"], event["pid"], tid] = event["args"]
        elif phase == "X":
            add(event, float(event["dur"]))
        elif phase == "B":
            begun[event["pid"], event["tid"]].append(event)
        elif phase == "E" and (stack := begun[event["pid"], event["tid"]]):
            beginning = stack.pop()
            add(beginning, float(event["ts"]) - float(beginning["ts"]))

    def order(key: tuple[Any, Any]) -> float:
        return float(metadata.get(("process_sort_index", key[0], None), {}).get("sort_index", 0))

    return [
        Track(
            str(metadata.get(("process_name", pid, None), {}).get("name", pid)),
            str(metadata.get(("thread_name", pid, tid), {}).get("name", tid)),
            slices[pid, tid],
        )
        for pid, tid in sorted(slices, key=order)
    ]
