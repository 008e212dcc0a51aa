"""`npurt simulate`: run a PyTorch command, with torch_npu provided by the simulator.

The command finds torch_npu on `PYTHONPATH`, so its children do too, and no other process does. This module imports
neither torch nor the front end. What only torch can tell is checked when the command imports it.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

import npurt
from npurt.cli._ranks import add_job_options, environment_for, run_ranks
from npurt.config import Settings

_SITE = str(Path(npurt.__file__).parent / "pytorch" / "site")
_PYTHON_NAMES = ("python", "python3")
_LOOPBACK = "127.0.0.1"


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_options(parser, ranks_help="start this many ranks, with torchrun's variables; by default, set none")
    parser.add_argument("-m", dest="is_module", action="store_true", help="COMMAND is a module, as in python -m")
    parser.add_argument("program", metavar="COMMAND", help="such as train.py, python, torchrun or pytest")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="passed on to the command")


def execute(options: argparse.Namespace) -> int:
    _check_requirements()
    environment = environment_for(options)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")]))
    environment["PATH"] = _search_path()
    command = [*_resolve(options.program, options.is_module, environment["PATH"]), *options.arguments]
    if options.ranks is None:
        _become(command, environment)
    environment["MASTER_ADDR"] = _LOOPBACK
    environment["MASTER_PORT"] = os.environ.get("MASTER_PORT") or str(_free_port())
    return run_ranks("npurt simulate", options, _as_rank_command(command), environment)


def _check_requirements() -> None:
    if (driver := Settings().driver) != "cpu":
        raise ValueError(
            f"NPURT_DRIVER is {driver!r}, but torch_npu is simulated only on the cpu driver. Unset it or, on Ascend "
            "hardware, run the command by itself with the real torch_npu"
        )
    if missing := [name for name in ("torch", "cffi") if importlib.util.find_spec(name) is None]:
        raise ValueError(
            f"{sys.executable} has no {' and no '.join(missing)}; install npurt with its torch extra, as in "
            "`pip install -e '.[torch]'`"
        )


def _search_path() -> str:
    """Return `PATH` with this Python's own commands, such as torchrun, even if its environment was not activated."""
    folders, own = os.get_exec_path(), os.path.dirname(sys.executable)
    return os.pathsep.join(folders if own in folders else [own, *folders])


def _resolve(program: str, is_module: bool, search_path: str) -> list[str]:
    """Return the start of the command line. `python` is the one that has npurt, whatever `PATH` says."""
    if is_module:
        return [sys.executable, "-m", program]
    if program in _PYTHON_NAMES:
        return [sys.executable]
    is_file = os.path.isfile(program)
    if is_file and program.endswith(".py"):
        return [sys.executable, program]
    if found := shutil.which(program, path=search_path):
        return [found]
    if is_file:
        raise ValueError(f"{program!r} is not a command; name what runs it first, as in `python {program}`")
    raise ValueError(f"there is no script or command {program!r}")


def _as_rank_command(command: list[str]) -> list[str]:
    """Return a command as `Job.start` takes it. A plain Python one gets the supervisor's ordering of tracebacks."""
    match command:
        case [sys.executable, "-m", module, *arguments]:
            return ["module", module, *arguments]
        case [sys.executable, script, *arguments] if os.path.isfile(script):
            return ["script", script, *arguments]
    return ["program", *command]


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Replace this process, so that the exit status, signals and the terminal are the command's own."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execve(command[0], command, environment)


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])
