"""The pytest plugin. Its fixtures do nothing until a test asks for one."""

from __future__ import annotations

import gc
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

import npurt
from npurt.config import format_size
from npurt.driver import format_site
from npurt.engine import Runtime, current_runtime, print_lost_errors, take_lost_errors
from npurt.testing._fresh import fresh_runtime

_HAS_PASSED = pytest.StashKey[bool]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "npurt(**settings): settings for the runtime of npurt's fixtures")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    """Note whether the test passed, which the teardown of `npurt_runtime` cannot otherwise tell."""
    outcome = yield
    item.stash[_HAS_PASSED] = outcome.excinfo is None


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Fail the session for errors that nothing waited for, in tests that used npurt without the fixtures."""
    lost = take_lost_errors()
    print_lost_errors(lost)
    if lost and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


class _TestFailed(Exception):
    """Raised through `fresh_runtime` after a failed test, so that the runtime ends without waiting for peers."""


@pytest.fixture
def npurt_runtime(request: pytest.FixtureRequest) -> Iterator[None]:
    """Give the test a runtime of its own, with the race checker on.

    `@pytest.mark.npurt(...)` adds settings, as `fresh_runtime` takes them. If the test passes, teardown waits for its
    queued work. It then fails the test for an error that nothing waited for, and for an array or open communicator
    that something outside the test still refers to.

    Args:
        request: pytest's description of the test, which has its markers.
    """
    settings: dict[str, object] = {"check": True}
    for marker in reversed(list(request.node.iter_markers("npurt"))):
        settings |= marker.kwargs
    try:
        with fresh_runtime(**settings):
            runtime = current_runtime()
            yield
            if not request.node.stash.get(_HAS_PASSED, False):
                raise _TestFailed  # the failure's traceback holds the test's arrays, which would look like leaks
            request.node.funcargs.clear()  # pytest keeps other fixtures' values there until teardown is over
            leaks = _find_leaks(runtime)
    except _TestFailed:
        return
    if leaks:
        pytest.fail(
            "\n  ".join(["npurt: these leak, since something outside the test still refers to them:", *leaks]), False
        )


def _find_leaks(runtime: Runtime) -> list[str]:
    """Describe each allocation and open communicator that is still alive after a garbage collection."""

    def survivors() -> list[str]:
        runtime.allocations.collect()
        return [
            f"{'a pinned' if memory.device is None else 'an'} array of {format_size(memory.nbytes)} "
            f"allocated at {format_site(memory.site)}"
            for memory in runtime.allocations.all()
        ] + [
            f"rank {comm.rank} of the communicator made at {format_site(comm.site)}, which was not closed"
            for comm in list(runtime.communicators)
            if comm.is_open
        ]

    if survivors():
        for stream_state in runtime.streams():  # queued work can hold arrays of npurt's own
            stream_state.drain(1.0)
        gc.collect()
        runtime.cleanup.wait(1.0)  # so can a dropped graph, until it is released
    return survivors()


@pytest.fixture
def npurt_device(npurt_runtime: None) -> npurt.Device:
    """Give the test device 0 of a runtime of its own.

    Args:
        npurt_runtime: The fixture that makes the runtime, and checks it at teardown.

    Returns:
        The device.
    """
    return npurt.Device(0)


@pytest.fixture
def npurt_spawn(npurt_runtime: None) -> Callable[..., list[Any]]:
    """Give the test a way to run ranks in a runtime of its own.

    Args:
        npurt_runtime: The fixture that makes the runtime, and checks it at teardown.

    Returns:
        `npurt.spawn`, with the defaults `mode="thread"` and `timeout=60`.
    """

    def spawn(fn: Callable[..., Any], size: int, **options: Any) -> list[Any]:
        return npurt.spawn(fn, size, **{"mode": "thread", "timeout": 60, **options})

    return spawn
