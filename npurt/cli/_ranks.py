"""What `npurt run` and `npurt simulate` share: their options, and starting a job's ranks."""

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


def add_job_options(parser: argparse.ArgumentParser, *, ranks_help: str) -> None:
    parser.add_argument("-n", "-np", "--ranks", type=whole_number(1), metavar="N", help=ranks_help)
    parser.add_argument(
        "--trace",
        type=parsed_by(parse_trace_path),
        default=argparse.SUPPRESS,
        metavar="FILE",
        help="write a timeline of all ranks there (NPURT_TRACE)",
    )


def environment_for(options: argparse.Namespace) -> dict[str, str]:
    """Return the environment of a job's processes, apart from the variables that give each its rank."""
    trace = options.trace if "trace" in options else Settings().trace
    if trace is not None:
        check_writable(trace)
    return os.environ | job_environment() | {"NPURT_TRACE": trace or ""}


def run_ranks(name: str, size: int, command: list[str], environment: dict[str, str]) -> int:
    """Run `command`, as `Job.start` takes it, on `size` ranks, and return the job's exit status."""
    if load_driver_class(Settings().driver).is_simulator:  # a vendor's runtime is started by the ranks alone
        current_runtime().check_device_index(size - 1)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with contextlib.closing(Job(name)) as job:
        for rank in range(size):
            job.start(rank, size, command, environment)
        return job.supervise()
