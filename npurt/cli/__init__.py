"""The `npurt` command. Its Python names are internal.

Each subcommand is a module with `configure(parser)`, which adds its arguments, and `execute(options)`, which returns
the exit status. The first line of the module's docstring, after the colon, is the subcommand's help text.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import npurt
from npurt.cli import _bench, _conformance, _info, _predict, _run, _simulate, _trace

__all__ = ["main"]

_COMMANDS = {
    "run": _run,
    "simulate": _simulate,
    "info": _info,
    "trace": _trace,
    "predict": _predict,
    "bench": _bench,
    "conformance": _conformance,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, by default those of `sys.argv`, and return its exit status."""
    parser = argparse.ArgumentParser(prog="npurt", description="Run, inspect and measure npurt programs.")
    parser.add_argument("--version", action="version", version=f"npurt {npurt.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0].partition(": ")[2]
        module.configure(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    options, extra = parser.parse_known_args(arguments)
    if extra and not hasattr(options, "extra"):
        commands.choices[options.command].error(f"unrecognized arguments: {' '.join(extra)}")
    options.extra = [argument for argument in extra if argument != "--"]
    try:
        status: int = _COMMANDS[options.command].execute(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (npurt.NpurtError, ValueError, OSError) as error:
        print(f"npurt {options.command}: {error}", file=sys.stderr)
        return 1
    return status
