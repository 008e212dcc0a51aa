"""The warnings about what a kernel is passed, and what it returns."""

import threading
import types
import warnings
import weakref

import numpy as np
import pytest

import npurt
from npurt.testing import fresh_runtime, hold
from support import DEADLINE, assert_names, here

look = npurt.kernel(lambda value: None)
LOG = []


def log_something():
    LOG.append(1)


@pytest.mark.parametrize(
    ("value", "change"),
    [
        ([1, 2], lambda value: value.__setitem__(0, 99)),
        ({"scale": 1}, lambda value: value.update(scale=2)),
        ({1}, lambda value: value.add(2)),
        (({"rows": [[1]]},), lambda value: value[0]["rows"][0].clear()),
        ([0] * 100_000, lambda value: value.__setitem__(-1, 1)),
    ],
)
def test_a_change_by_the_host_is_warned_of_once(stream, value, change):
    seen = []
    keep = npurt.kernel(lambda value: seen.append(value))
    with hold(stream):
        for _ in range(3):
            queued = keep(value=value, stream=stream) or here()
        change(value)
    with pytest.warns(npurt.RaceWarning) as caught:
        stream.synchronize()
    assert [f"{warning.filename}:{warning.lineno}" for warning in caught] == [queued]
    assert_names(caught[0].message, "'value'", "Pass a copy")
    assert [each is value for each in seen] == [True] * 3


def test_a_change_is_found_behind_kernels_that_did_not_make_it(stream):
    table, has_started, may_end = [1], threading.Event(), threading.Event()
    npurt.kernel(lambda: has_started.set() or may_end.wait(DEADLINE))(stream=stream)
    assert has_started.wait(DEADLINE)
    look(5, stream=stream)
    queued = look(table, stream=stream) or here()
    table[0] = 2
    may_end.set()
    with pytest.raises(npurt.RaceWarning, match=queued):
        stream.synchronize()


def test_a_change_by_a_kernel_is_not_warned_of(stream, other):
    results = []
    holder = types.SimpleNamespace(results=results)
    for value, change in [
        (results, lambda: npurt.kernel(lambda results: results.append(1))(results, stream=other)),
        (results, lambda: npurt.kernel(lambda: results.append(1))(stream=other)),
        (results, lambda: npurt.kernel(lambda holder: holder.results.append(1))(holder, stream=other)),
        (LOG, lambda: npurt.kernel(lambda: log_something())(stream=other)),
    ]:
        with hold(stream):
            look(value, stream=stream)
            change()
            other.synchronize()
        stream.synchronize()
    append = npurt.kernel(lambda results: results.append(1))
    for index in range(200):
        append(results, stream=(stream, other)[index % 2])
    stream.device.synchronize()
    assert len(results) == 203


def test_a_change_that_a_running_kernel_undoes_is_not_warned_of(stream):
    stack, has_pushed, may_pop = [], threading.Event(), threading.Event()

    @npurt.kernel
    def push_and_pop(stack):
        stack.append(1)
        has_pushed.set()
        assert may_pop.wait(DEADLINE)
        stack.pop()

    push_and_pop(stack, stream=stream)
    assert has_pushed.wait(DEADLINE)
    look(stack, stream=stream)
    may_pop.set()
    stream.synchronize()
    assert stack == []


def test_a_suppressed_call_is_not_warned_of(stream):
    table = [1]
    with hold(stream), npurt.debug.suppress():
        look(table, stream=stream)
        table.clear()
    stream.synchronize()
    assert stream.query()


def test_an_equal_value_or_a_later_change_is_not_warned_of(stream):
    table = [1000, (1.5, 2)]
    with hold(stream):
        look(table, stream=stream)
        table[:] = [int("1000"), (float("1.5"), 2)]
    stream.synchronize()
    table.clear()
    assert stream.query()


def test_a_warning_that_no_wait_raised_is_not_lost():
    with pytest.raises(npurt.NpurtError, match="RaceWarning: the host changed a list"), fresh_runtime(check=True):
        stream, table = npurt.Device(0).default_stream, [1]
        with hold(stream):
            look(table, stream=stream)
            table.clear()


def test_arguments_are_dropped_once_the_kernel_has_run(stream):
    value = {1}
    alive = weakref.ref(value)
    look(value, stream=stream)
    del value
    stream.synchronize()
    assert alive() is None


def test_a_result_that_was_returned_and_not_stored_is_warned_of(device):
    x = device.zeros(4)
    npurt.kernel(writes="out")(lambda out, x: x + 1)(device.empty(4), x)
    with pytest.warns(npurt.UninitializedWarning, match=f"{here(-1)}, returned an array"):
        device.synchronize()
    with warnings.catch_warnings(record=True) as caught:
        npurt.kernel(writes="out")(lambda out, x: np.add(x, 1, out=out))(device.empty(4), x)
        npurt.kernel(writes="out")(lambda out, x: np.add(x, 1, out=out) * 2)(device.empty(4), x)
        npurt.kernel(writes="out")(lambda out: out)(device.empty(4))
        npurt.kernel(lambda x: x * x)(x)
        device.synchronize()
    assert not caught
