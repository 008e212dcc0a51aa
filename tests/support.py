"""What several test files share."""

import contextlib
import gc
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import npurt

ROOT = Path(__file__).parent.parent
DEADLINE = 240
"""Turns a hang into a failure. The longest programs take 30 s on an idle machine, and several times that under load."""
MIB = 1 << 20
PYTHON = sys.executable
NPURT = (PYTHON, "-m", "npurt")


def require(is_present, reason):
    """Skip for a user who lacks something, and fail in CI, where nothing may be skipped."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_module(name):
    require(importlib.util.find_spec(name), f"{name} is not installed")


def mpiexec(ranks):
    need_module("mpi4py")
    path = shutil.which("mpiexec", path=os.path.dirname(PYTHON))
    require(path, "there is no mpiexec beside Python: pip install mpich")
    return path, "-n", ranks, PYTHON


def run(*command, status=0, cwd=None, stdin=None, **variables):
    """Run a command to its end, and check its exit status unless that is given as `None`."""
    result = subprocess.run(
        [str(part) for part in command],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        cwd=cwd,
        input=stdin or "",
    )
    assert status in (None, result.returncode), f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def run_cleanly(*command, **options):
    result = run(*command, **options)
    assert result.stderr == ""
    return result.stdout


@contextlib.contextmanager
def started(*command, **variables):
    """Start a command with pipes on all three sides, and see that it has ended when the block does."""
    with subprocess.Popen(
        [str(part) for part in command],
        env=os.environ | {"PYTHONUNBUFFERED": "1"} | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_exit(pid):
    """Block until a process that is not this one's child has ended."""
    deadline = time.monotonic() + DEADLINE
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        while "zombie" not in Path(f"/proc/{pid}/status").read_text():
            assert time.monotonic() < deadline, f"process {pid} is still running"
            time.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def here(offset=0):
    """Return the caller's place as messages write it, or that of a line nearby."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno + offset}"


def error_of(function, *args, **kwargs):
    """Return what a call raises, without its traceback, so that a rank can return it."""
    try:
        function(*args, **kwargs)
    except npurt.NpurtError as error:
        return type(error)(str(error))
    return None


def set_timeout(comm, seconds):
    """Shorten a simulated communicator's timeout only once the ranks have joined, however long that took."""
    endpoint = comm._state.handle._endpoint
    endpoint.member = endpoint.member._replace(timeout=seconds)


def assert_names(error, *parts):
    missing = [part for part in parts if part not in str(error)]
    assert not missing, f"{missing} not in: {error}"


def close_unseen(stream):
    """Close a stream as dropping it does, but now. Unlike `close`, it orders nothing that the program does next."""
    stream._state.drain()
    stream._state.release()


def count_calls(function):
    """Return how many Python and C calls this thread makes in `function`: a cost that load cannot change."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    gc.disable()  # or the finalizers of earlier tests' objects would be counted
    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return count
