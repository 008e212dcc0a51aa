"""`npurt conformance`: check that a driver keeps npurt's promises. Other options go to pytest."""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys

import npurt
from npurt.testing import fresh_runtime

_SUITE = os.path.join(os.path.dirname(npurt.__file__), "testing", "conformance")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--driver", metavar="NAME", help="the driver to check (NPURT_DRIVER)")
    parser.set_defaults(extra=[])


def execute(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("pytest") is None:
        raise npurt.ConfigError("the suite runs on pytest, which is not installed; run `pip install pytest`")
    if options.driver is not None:
        os.environ["NPURT_DRIVER"] = options.driver
    with fresh_runtime():
        name, count = npurt.driver_name(), npurt.device_count()
        if not count:
            raise npurt.DriverError(f"driver {name!r} shows no device, so there is nothing to check")
        print(f"Checking driver {name!r} on {count} x {npurt.Device(0).name}", flush=True)
    settings = ["-c", os.path.join(_SUITE, "pytest.ini"), "--confcutdir", _SUITE]
    return subprocess.call([sys.executable, "-m", "pytest", *settings, _SUITE, *options.extra])
