"""Writing and reading the trace file, which is in Chrome's JSON format.

All ranks of a job share one file. Each process merges its events into it, under a file lock, when its runtime ends.
"""

from __future__ import annotations

import fcntl
import json
import math
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from npurt.config import job_start
from npurt.errors import ConfigError

_OPENING = b'{"traceEvents"'


class Process(NamedTuple):
    """The events of one device, by stream, which the viewer shows as a process.

    Their times are microseconds after `origin`, which is itself in microseconds since the epoch.
    """

    name: str
    order: int
    origin: int
    streams: Sequence[tuple[str, list[dict[str, Any]]]]


class Slice(NamedTuple):
    """One operation in a trace, with its times in microseconds."""

    name: str
    start: float
    end: float
    is_communication: bool


class Track(NamedTuple):
    """The operations of one stream in a trace."""

    process: str
    stream: str
    slices: list[Slice]


def check_writable(path: str) -> None:
    """Raise `ConfigError` if the trace cannot be written there, or would replace a file that is not JSON or a trace."""
    folder = os.path.dirname(path)
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise ConfigError(f"NPURT_TRACE={path!r} cannot be written; name a file in a folder that exists")
    if os.path.isfile(path) and not path.lower().endswith(".json"):
        with open(path, "rb") as file:
            if not _OPENING.startswith(file.read(len(_OPENING))):
                raise ConfigError(f"the trace would overwrite {path!r}, which is not one; name a new or a .json file")


def append_to_trace(path: str, processes: Sequence[Process]) -> None:
    """Add processes to the trace. What this job's other ranks wrote is kept, and an earlier job's is replaced."""
    try:
        with open(path, "a+", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            try:
                trace = json.load(file)
                is_ours = trace["otherData"]["written"] >= job_start()
                events, origin = (trace["traceEvents"], trace["otherData"]["origin"]) if is_ours else ([], None)
            except (ValueError, KeyError, TypeError, RecursionError):
                events, origin = [], None
            text = _merged(events, origin, processes)
            file.truncate(0)
            file.write(text)
    except OSError as error:
        raise ConfigError(f"NPURT_TRACE={path!r} cannot be written: {error.strerror}") from error


def _merged(events: list[dict[str, Any]], origin: int | None, processes: Sequence[Process]) -> str:
    """Return the JSON for the file's `events` together with new processes, all timed from the earliest origin."""
    origins = [process.origin for process in processes] + ([] if origin is None else [origin])
    earliest = min(origins, default=None)
    for event in events:
        if "ts" in event and origin is not None and earliest is not None:
            event["ts"] = round(event["ts"] + (origin - earliest), 3)
    number = max((event.get("tid", event["pid"]) for event in events), default=0)
    for process in processes:
        number = pid = number + 1
        shift = process.origin - (earliest or 0)
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process.name}})
        events.append({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": process.order}})
        for name, entries in process.streams:
            number += 1
            events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": number, "args": {"name": name}})
            for entry in entries:
                times = {"ts": entry["ts"] + shift} | ({"dur": entry["dur"]} if "dur" in entry else {})
                events.append(
                    entry | {"pid": pid, "tid": number} | {key: round(value, 3) for key, value in times.items()}
                )
    other = {"origin": earliest, "written": time.time()}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": other})


def read_trace(path: str) -> list[Track]:
    """Return a trace's tracks in rank order. Raise `ValueError` for a file that is not a trace."""
    try:
        with open(path, "rb") as file:
            trace = json.load(file)
        events = trace if isinstance(trace, list) else trace["traceEvents"]
        metadata = {(e["name"], e["pid"], e.get("tid")): e["args"] for e in events if e["ph"] == "M"}
        slices: dict[tuple[Any, Any], list[Slice]] = {}
        for event in events:
            if event["ph"] == "X":
                start, duration = float(event["ts"]), float(event["dur"])
                if not (math.fabs(start) < 1e18 and 0 <= duration < 1e18):
                    raise ValueError(f"an event starts at {start} and lasts {duration}")
                entry = Slice(str(event["name"]), start, start + duration, event.get("cat") == "communication")
                slices.setdefault((event["pid"], event["tid"]), []).append(entry)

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
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a trace ({type(error).__name__}: {error!s:.200}); make one with `npurt run --trace FILE`"
        ) from None
