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
from npurt.driver import Capability, load_driver_class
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
    parser.add_argument("--dry", action="store_true", help="keep no data in arrays over 1 MiB, and report peak memory")
    parser.add_argument(
        "--only-rank",
        type=whole_number(0),
        metavar="R",
        help="with --dry and -n: start that rank alone, and take the others to make the matching calls",
    )


def environment_for(options: argparse.Namespace) -> dict[str, str]:
    """Return the environment of a job's processes, apart from the variables that give each its rank."""
    trace = options.trace if "trace" in options else Settings().trace
    if trace is not None:
        check_writable(trace)
    _check_dry_run(options)
    environment = os.environ | job_environment(has_only_rank=options.only_rank is not None)
    if options.dry:
        environment[Settings.variables()["cpu_dry"]] = "1"
    return environment | {"NPURT_TRACE": trace or ""}


def _check_dry_run(options: argparse.Namespace) -> None:
    settings, rank = Settings(), options.only_rank
    if rank is not None and not (options.dry or settings.cpu_dry):
        raise ValueError("--only-rank leaves out the other ranks' data, so it needs --dry too")
    if rank is not None and rank >= (options.ranks or 0):
        raise ValueError(f"--only-rank {rank} needs -n with the size of the whole job, which is at least {rank + 1}")
    if (options.dry or rank is not None) and Capability.DRY_RUN not in load_driver_class(settings.driver).capabilities:
        raise ValueError(f"driver {settings.driver!r} has no dry runs; unset NPURT_DRIVER to use the simulator")


def run_ranks(name: str, options: argparse.Namespace, command: list[str], environment: dict[str, str]) -> int:
    """Run `command`, as `Job.start` takes it, on the ranks that the options ask for, and return the exit status."""
    size = options.ranks or 1
    if load_driver_class(Settings().driver).is_simulator:  # a vendor's runtime is started by the ranks alone
        current_runtime().check_device_index(size - 1 if options.only_rank is None else 0)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with contextlib.closing(Job(name)) as job:
        if options.only_rank is None:
            for rank in range(size):
                job.start(rank, size, command, environment)
        else:
            job.start(options.only_rank, size, command, environment, current_runtime().driver.device_count())
        return job.supervise()
