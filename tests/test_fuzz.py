"""Each of npurt's own parsers gives a value or its one kind of error, whatever it is fed."""

import contextlib
import io
import json
import tracemalloc
import warnings

import msgpack
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import npurt
from npurt import config
from npurt.cli import main
from npurt.comm._root_info import _make
from npurt.memory import _options
from npurt_cpu.comm._membership import JoinRequest, RootPayload
from npurt_cpu.comm._wire import MAX_MESSAGE, decode, encode

fuzz = settings(max_examples=300)
NUMBERS = st.integers(-(2**63), 2**64 - 1) | st.floats()
TREES = st.recursive(st.none() | NUMBERS | st.text(max_size=5), lambda inner: st.lists(inner, max_size=9))


def text_of(*words):
    return st.lists(st.sampled_from([*words, *"0123456789"]) | st.text(max_size=2), max_size=10).map("".join)


@st.composite
def damaged(draw, data):
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=6)) + data[start + draw(st.integers(0, 6)) :]


INFO = bytes(_make("cpu", encode(RootPayload("direct", "host", "\0address", b"token"))))
JOIN_REQUEST = encode(JoinRequest(b"token", 0, 2, 0, 1.0, "device", "process", "site"))


@fuzz
@given(st.binary() | damaged(INFO))
def test_a_root_info_is_whole_or_refused(data):
    with contextlib.suppress(ValueError):
        assert bytes(npurt.RootInfo.from_bytes(data)) == INFO


@fuzz
@given(st.binary() | damaged(JOIN_REQUEST) | TREES.map(msgpack.packb))
@example(b"\xdd\xff\xff\xff\xff")
@example(b"\x91" * MAX_MESSAGE)
@example(b"\xdc\xff\x00" * (MAX_MESSAGE // 3))
@example(b"\x81\x90\x00")
def test_a_control_message_is_parsed_or_refused_in_bounded_memory(data):
    tracemalloc.start()
    try:
        request = JoinRequest.parse(data)
        assert request is None or JoinRequest.parse(encode(request))[:4] == request[:4]
        for parse in (RootPayload.parse, decode):
            with contextlib.suppress(ValueError):
                parse(data)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@fuzz
@given(text_of(*(f"{key}:" for key in _options._PARSERS), *":,[]> -.", "True", "1g", "64", "nan", "9" * 30))
@example("roundup_power2_divisions:[" + "1:1," * 50_000)
def test_an_allocator_string_gives_consistent_options_or_a_config_error(text):
    with warnings.catch_warnings(), contextlib.suppress(npurt.ConfigError):
        warnings.simplefilter("ignore", npurt.ConfigWarning)
        options = _options.parse_options("NAME", text)
        assert options.max_split_size >= options.large_segment_size > 10 << 20
        assert len(options.roundup_power2_divisions) == 16


@fuzz
@given(text_of(*".eE-+_ ,", "GiB", "k", "ms", "min", "inf", "nan", "true", "٣", "²", "9" * 5000), st.data())
def test_every_setting_gives_a_value_or_names_its_variable(text, data):
    name, variable = data.draw(st.sampled_from(sorted(config.Settings.variables().items())))
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", npurt.ConfigWarning)
        for key in (variable, "ASCEND_RT_VISIBLE_DEVICES"):
            patch.setenv(key, text.replace("\0", ""))
        try:
            getattr(config.Settings(), name)
            assert set(config.Settings().visible_devices(8)) <= set(range(8))
        except npurt.ConfigError as error:
            assert str(error).startswith((variable, "ASCEND_RT_VISIBLE_DEVICES"))


EVENTS = st.fixed_dictionaries(
    {
        "ph": st.sampled_from("XXMs"),
        "name": st.sampled_from(["process_name", "process_sort_index", "thread_name", "\ud800"]),
        **{key: st.integers(0, 2) | TREES for key in ("pid", "tid", "ts", "dur")},
    },
    optional={"args": TREES | st.fixed_dictionaries({"name": TREES, "sort_index": TREES})},
)
SLICES = st.fixed_dictionaries(
    {"ph": st.just("X"), "name": st.text(), **{key: st.integers(0, 2) for key in ("pid", "tid", "ts", "dur")}}
)


def summarize(path, data):
    """Return the exit status of `npurt trace` for a file of `data`, with its output and its error output."""
    path.write_bytes(data)
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(["trace", str(path)])
    return status, output.getvalue(), errors.getvalue()


def assert_summary_counts_every_slice(output, events):
    slices = sum(event["ph"] == "X" for event in events)
    if not slices:
        assert output == "The trace holds no work.\n"
        return
    _, *rows, footer = output.encode().splitlines()  # encoding fails on a lone surrogate, as printing would
    assert footer.startswith(b"The trace spans ")
    assert sum(int(row.split()[-5]) for row in rows) == slices


@settings(max_examples=150)
@given(st.binary() | (TREES | st.lists(EVENTS, max_size=4)).map(lambda value: json.dumps(value).encode()))
@example(b"[" * 200_000)
def test_a_trace_file_is_summarized_whole_or_refused(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    status, output, errors = summarize(path, data)
    if status == 0:
        assert errors == ""
        assert_summary_counts_every_slice(output, json.loads(data))
    else:
        assert (status, output) == (1, "")
        assert errors.startswith(f"npurt trace: {path} is not a trace (")


@given(st.lists(SLICES, max_size=6))
def test_a_well_formed_trace_is_never_refused(tmp_path_factory, events):
    status, output, errors = summarize(tmp_path_factory.getbasetemp() / "valid.json", json.dumps(events).encode())
    assert (status, errors) == (0, "")
    assert_summary_counts_every_slice(output, events)
