"""`npurt run`: start a script on several ranks of this host, which call Communicator.from_env()."""

from __future__ import annotations

import argparse
import os
import sys

from npurt.cli._ranks import add_job_options, environment_for, run_ranks


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_options(parser, ranks_help="how many (1)")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as in python -m")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="passed on to the script")


def execute(options: argparse.Namespace) -> int:
    options.is_module |= options.script == "npurt"  # as in `npurt run -n 2 npurt bench all_reduce`
    if not options.is_module and not os.path.isfile(options.script):
        raise ValueError(f"there is no file {options.script!r}; name a script, without `python`, or a module with -m")
    if options.ranks is None and "-n" in options.arguments:
        print("npurt run: starting 1 rank; a -n that comes after the script is the script's", file=sys.stderr)
    command = ["module" if options.is_module else "script", options.script, *options.arguments]
    return run_ranks("npurt run", options, command, environment_for(options))
