"""`npurt run`: start a script on several ranks of this host, which call Communicator.from_env()."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys

from npurt.cli._options import parsed_by, whole_number
from npurt.config import Settings, job_environment, parse_trace_path
from npurt.debug.trace import check_writable
from npurt.driver import load_driver_class
from npurt.engine import current_runtime
from npurt.launch.supervisor import Job


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "-np", "--ranks", type=whole_number(1), metavar="N", help="how many (1)")
    parser.add_argument(
        "--trace",
        type=parsed_by(parse_trace_path),
        default=argparse.SUPPRESS,
        metavar="FILE",
        help="write a timeline of all ranks there (NPURT_TRACE)",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as in python -m")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="passed on to the script")


def execute(options: argparse.Namespace) -> int:
    options.is_module |= options.script == "npurt"  # as in `npurt run -n 2 npurt bench all_reduce`
    if not options.is_module and not os.path.isfile(options.script):
        raise ValueError(f"there is no file {options.script!r}; name a script, without `python`, or a module with -m")
    if options.ranks is None and "-n" in options.arguments:
        print("npurt run: starting 1 rank; a -n that comes after the script is the script's", file=sys.stderr)
    options.ranks = options.ranks or 1
    if load_driver_class(Settings().driver).is_simulator:  # a vendor's runtime is started by the ranks alone
        current_runtime().check_device_index(options.ranks - 1)
    environment = os.environ | job_environment()
    trace = options.trace if "trace" in options else Settings().trace
    environment["NPURT_TRACE"] = trace or ""
    if trace is not None:
        check_writable(trace)
    command = ["module" if options.is_module else "script", options.script, *options.arguments]
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with contextlib.closing(Job()) as job:
        for rank in range(options.ranks):
            job.start(rank, options.ranks, command, environment)
        return job.supervise()
