"""The trace file, in Chrome's JSON format, to which all ranks of a job add their events as they run.

    {"otherData": {"format": "npurt trace", "version": 2, ...},      padded to a fixed width
    "traceEvents": [
    {...},
    {...}
    ]}

A writer locks the file, writes its events and a new closing over the old closing, and then updates the header. So it
never reads what others wrote, and the file is valid JSON in between. The header says where the last whole write
ended, which lets the next writer, and `read_trace`, drop one that a kill or a full disk cut short.

Version 1 had no `format` or `version`, and had `otherData` at its end.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from npurt._outputs import OutputKind, check_output
from npurt.config import job_start
from npurt.errors import ConfigError

Event = dict[str, Any]

FORMAT = "npurt trace"
VERSION = 2

KIND = OutputKind("an npurt trace", rb'\s*\{\s*("traceEvents"|"otherData":\s*\{\s*"format":\s*"npurt trace")')
_HEADER_START = b'{"otherData": '
_HEADER_BYTES = 256
_EVENTS_START = b',\n"traceEvents": ['
_CLOSING = b"\n]}\n"
_encode = json.JSONEncoder(separators=(",", ":")).encode

# Two bytes of the file serve as locks. The kernel releases both when a process dies.
_WRITING = 0
"""Locked by the process that is changing the file."""
_IN_USE = 1
"""Share-locked by every process that has the file open."""
_LOCK_TIMEOUT = 60
_LOCK_POLL_SECONDS = 0.002

_process_lock = threading.Lock()
"""File locks do not keep apart the runtimes of one process, and closing any descriptor of the file releases them."""


def _after_fork() -> None:
    global _process_lock
    _process_lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


@dataclass(kw_only=True)
class _Header:
    """The file's `otherData`."""

    format: str = FORMAT
    version: int = VERSION
    origin: int
    """What the events' times count from, in microseconds since the epoch."""
    written: float = 0.0
    """The Unix time of the last write."""
    ids: int = 0
    """The highest `pid` or `tid` given out."""
    events: int = 0
    end: int = _HEADER_BYTES + len(_EVENTS_START)
    """The offset of the closing."""


def check_writable(path: str) -> None:
    """Raise `ConfigError` if the trace cannot be written there, or would replace a file of another kind."""
    try:
        with _process_lock:
            check_output(path, KIND)
    except OSError as error:
        raise ConfigError(f"NPURT_TRACE: {error}") from None
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"NPURT_TRACE={path!r} is a device or a pipe; name a regular file, or 0 for no trace")
    if path.lower().endswith(".gz"):
        raise ConfigError(
            f"NPURT_TRACE={path!r}: a trace grows as the job runs, so it cannot be compressed yet; leave out the "
            "'.gz' and gzip the file afterwards, which `npurt trace` and Perfetto both open"
        )


class TraceFile:
    """One runtime's handle on the file. Its methods raise `OSError`, and must not be interrupted.

    Opening it keeps what this job's other ranks wrote, and replaces an earlier job's trace. The trace is this job's if
    it was written to after the job began, or if another process still has it open.
    """

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with self._locked():
                header = self._read_header()
                has_other_writers = not self._try_lock(_IN_USE)
                fcntl.lockf(self._fd, fcntl.LOCK_SH, 1, _IN_USE)
                if header is None or not (has_other_writers or header.written >= job_start()):
                    header = _Header(origin=int(job_start() * 1e6))
                    self._write_header(header)
                self._append(header, ())
        except BaseException:
            self.close()
            raise
        self.origin = header.origin
        """What the events' times count from, in microseconds since the epoch."""

    def new_id(self) -> int:
        """Return a number for a `pid` or a `tid`, which no other writer gets."""
        with self._locked():
            header = self._current_header()
            header.ids += 1
            self._write_header(header)
        return header.ids

    def append(self, events: Sequence[Event]) -> None:
        lines = [_encode(event).encode() for event in events]
        with self._locked():
            self._append(self._current_header(), lines)

    def close(self) -> None:
        with _process_lock:
            os.close(self._fd)

    def _append(self, header: _Header, lines: Sequence[bytes]) -> None:
        text = (b",\n" if header.events else b"\n") + b",\n".join(lines) if lines else b""
        try:
            self._write(text + _CLOSING, header.end)
            header.events += len(lines)
            header.end += len(text)
        except OSError:
            self._write(_CLOSING, header.end)
            raise
        finally:
            os.ftruncate(self._fd, header.end + len(_CLOSING))
        self._write_header(header)

    def _read_header(self) -> _Header | None:
        """Return the header, or `None` unless the file is a trace of this version just as its writers left it."""
        text = os.pread(self._fd, _HEADER_BYTES + len(_EVENTS_START), 0)
        try:
            header = _Header(**json.loads(text.removeprefix(_HEADER_START).removesuffix(_EVENTS_START)))
            return header if header.version == VERSION and header.end <= os.fstat(self._fd).st_size else None
        except (ValueError, TypeError):
            return None

    def _current_header(self) -> _Header:
        header = self._read_header()
        if header is None:
            raise OSError("something else changed the file while the job ran")
        fcntl.lockf(self._fd, fcntl.LOCK_SH, 1, _IN_USE)  # again, in case this process has opened and closed the file
        return header

    def _write_header(self, header: _Header) -> None:
        header.written = time.time()
        self._write((_HEADER_START + json.dumps(asdict(header)).encode()).ljust(_HEADER_BYTES) + _EVENTS_START, 0)

    def _write(self, data: bytes, offset: int) -> None:
        while data:
            count = os.pwrite(self._fd, data, offset)
            data, offset = data[count:], offset + count

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with _process_lock:
            for _ in range(int(_LOCK_TIMEOUT / _LOCK_POLL_SECONDS)):  # counted, so that a suspended job can resume
                if self._try_lock(_WRITING):
                    break
                time.sleep(_LOCK_POLL_SECONDS)
            else:
                raise TimeoutError(f"another process, perhaps a stopped one, kept it locked for {_LOCK_TIMEOUT} s")
            try:
                yield
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _WRITING)

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True
