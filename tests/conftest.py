import os
import signal
from textwrap import dedent

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["pytester", "standin_fixture"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("NPURT_", "ASCEND_", "PYTORCH_", "MASTER_"))]:
    del os.environ[name]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin in each of the hundreds of interpreters started


@pytest.fixture
def device(npurt_device):
    return npurt_device


@pytest.fixture
def stream(device):
    return device.create_stream("first")


@pytest.fixture
def other(device):
    return device.create_stream("second")


@pytest.fixture(params=["thread", "process"])
def spawn(request, npurt_spawn):
    """`npurt.spawn`, once in each mode."""
    return lambda function, size, *args: npurt_spawn(function, size, args=args, mode=request.param)


@pytest.fixture
def script(tmp_path):
    """Write a program, with npurt and NumPy imported on its first line, and return its path."""

    def write(source, name="program.py"):
        path = tmp_path / name
        path.write_text("import os, signal, sys, threading, time, numpy as np, npurt" + dedent(source))
        return path

    return write
