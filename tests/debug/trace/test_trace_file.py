"""Adding to a trace file, and reading one."""

import contextlib
import gzip
import json
import os
import tracemalloc

import pytest

from npurt.debug.trace import Slice, Track, _reader, read_trace
from npurt.debug.trace._file import TraceFile

FILL = {"ph": "X", "name": "fill", "pid": 1, "tid": 2, "ts": 3, "dur": 5}
TEXT = json.dumps({"schemaVersion": 1, "traceEvents": [FILL]}, indent=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def add(path, *events):
    with contextlib.closing(TraceFile(path)) as file:
        file.append(events)


def test_the_file_is_valid_after_every_write_of_any_writer(path):
    with contextlib.closing(TraceFile(path)) as first, contextlib.closing(TraceFile(path)) as second:
        for count, file in enumerate([first, second, first]):
            trace = json.loads(path.read_text())
            assert trace["traceEvents"] == [FILL] * count and trace["otherData"]["version"] == 2
            file.append([FILL])
        assert [first.new_id(), second.new_id()] == [1, 2] and first.origin == second.origin


def test_a_write_costs_the_same_whatever_other_ranks_wrote(path, monkeypatch):
    add(path, *[FILL] * 1000)
    moved = []
    read, write = os.pread, os.pwrite
    monkeypatch.setattr(os, "pread", lambda fd, count, offset: moved.append(count) or read(fd, count, offset))
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: moved.append(len(data)) or write(fd, data, offset))
    add(path, FILL)
    assert 0 < sum(moved) < 2000 and len(read_trace(path)[0].slices) == 1001


def test_a_write_that_a_kill_cut_short_is_dropped(path):
    add(path, FILL)
    path.write_text(path.read_text().removesuffix("\n]}\n") + ',\n{"ph":"X","name":"' + "long" * 99)
    assert len(read_trace(path)[0].slices) == 1
    add(path, FILL)
    assert json.loads(path.read_text())["traceEvents"] == [FILL, FILL]


def test_a_trace_that_lost_events_or_has_a_later_format_is_refused(path):
    add(path, FILL, FILL)
    text = path.read_text()
    for damaged, reason in [(text[:-20], "cut short"), (text.replace('"version": 2', '"version": 3'), "upgrade")]:
        path.write_text(damaged)
        with pytest.raises(ValueError, match=reason):
            read_trace(path)


FORMS = {
    "gzip": gzip.compress(TEXT.encode()),
    "BOM and CRLF": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "unclosed array": f"[{json.dumps(FILL)}".encode(),
    "unclosed array with a comma": f"[{json.dumps(FILL)},\n".encode(),
    "B and E": json.dumps([FILL | {"ph": "B"}, {"ph": "E", "pid": 1, "tid": 2, "ts": 8}, FILL | {"ph": "B"}]).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_format_is_read(path, form):
    path.write_bytes(FORMS[form])
    assert read_trace(path) == [Track("1", "2", [Slice("fill", 3, 8, False)])]


def test_a_trace_longer_than_the_readers_window_is_read_whole(path, monkeypatch):
    monkeypatch.setattr(_reader, "_LOOKAHEAD", 300)
    add(path, *(FILL | {"ts": start} for start in range(500)))
    assert [entry.start for entry in read_trace(path)[0].slices] == list(range(500))


def test_a_damaged_gzip_file_is_refused(path):
    path.write_bytes(FORMS["gzip"][:-20])
    with pytest.raises(ValueError, match="is not a trace"):
        read_trace(path)


@pytest.mark.parametrize(
    ("opening", "filler"),
    [("", "\0"), ("", " "), ('{"data": [', "1,"), ("[", '{"text": "a"},'), ("{", '"key": 1,'), ("", '{"line": 1}\n')],
)
def test_a_huge_file_that_is_no_trace_is_refused_without_reading_it_whole(path, monkeypatch, opening, filler):
    monkeypatch.setattr(_reader, "_LOOKAHEAD", 1000)
    path.write_text(opening + filler * (1 << 20))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="is not a trace"):
            read_trace(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 19
    finally:
        tracemalloc.stop()
