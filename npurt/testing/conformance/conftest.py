"""The conformance suite's fixtures, and its rules for skipping what a driver or chip declares that it lacks."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from typing import Any

import pytest

import npurt
from npurt.driver import Capability
from npurt.engine import current_runtime


def _require(capability: Capability) -> None:
    if capability not in current_runtime().driver.capabilities:
        pytest.skip(f"the driver does not declare {capability.value}")


@pytest.fixture(autouse=True)
def _needs(request: pytest.FixtureRequest, npurt_runtime: None) -> None:
    """Give every test a fresh runtime, and skip it if the driver lacks a capability in its `needs` marker."""
    for marker in request.node.iter_markers("needs"):
        for capability in marker.args:
            _require(capability)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    """Skip a test that meets a declared limit of the chip. Any other `UnsupportedError` is a failure."""
    try:
        return (yield)
    except npurt.UnsupportedError as error:
        chip = current_runtime().device(0).info.chip
        if chip is not None and re.search(rf"(?<!\w){re.escape(chip.full_name)}(?!\w)", str(error)):
            pytest.skip(f"the chip declares this limit: {error}")
        raise


@pytest.fixture
def device(npurt_device: npurt.Device) -> npurt.Device:
    return npurt_device


@pytest.fixture
def stream(device: npurt.Device) -> npurt.Stream:
    return device.create_stream("first")


@pytest.fixture
def other(device: npurt.Device) -> npurt.Stream:
    return device.create_stream("second")


@pytest.fixture
def ranks(npurt_spawn: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """Return a function that runs a program on thread ranks, and skips the test if there are too few devices."""
    _require(Capability.COMMUNICATION)

    def run(function: Callable[..., Any], size: int, *args: object) -> list[Any]:
        if npurt.device_count() < size:
            pytest.skip(f"it takes {size} devices")
        return npurt_spawn(function, size, args=args, timeout=300)

    return run
