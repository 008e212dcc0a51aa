"""`npurt info`: show the drivers, the devices and the settings in force."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import textwrap

import numpy as np

import npurt
from npurt.config import Settings, format_size
from npurt.driver import driver_names, load_driver, load_driver_class
from npurt.engine import current_runtime
from npurt.memory import parse_options

_UNSET = {
    "check": "on with a simulator, off with other drivers",
    "cpu_transport": "direct, or mpi or gloo across hosts",
    "acl_library_path": "the usual places",
    "gpu_library_path": "the usual places",
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add nothing, since this command takes no arguments."""


def execute(options: argparse.Namespace) -> int:
    """Print all that can be found out, and only then raise the problems met, so that one does not hide the rest."""
    settings = current_runtime().settings
    problems: dict[str, None] = {}
    print(f"npurt {npurt.__version__}, Python {platform.python_version()}, NumPy {np.__version__}")

    print("\nDrivers")
    for name in driver_names():
        try:
            driver = current_runtime().driver if name == settings.driver else load_driver(name, settings)
            state = f"{driver.device_count()} device(s); " + ", ".join(
                sorted(c.name.lower() for c in driver.capabilities)
            )
            if name != settings.driver:
                driver.close()
        except npurt.NpurtError as error:
            state = f"unavailable: {error}"
        title = f"{name} (in use)" if name == settings.driver else name
        print(f"  {title}: {textwrap.indent(state, '      ').lstrip()}")

    print("\nDevices")
    try:
        for device in map(npurt.Device, range(npurt.device_count())):
            free, total = map(format_size, device.mem_info())
            print(f"  {device.index}: {device.name}, {free} free of {total}")
    except npurt.NpurtError as error:
        problems[str(error)] = None
        print("  none")

    print("\nSettings")
    for name, variable in Settings.variables().items():
        try:
            value = _describe(settings, name)
        except npurt.ConfigError as error:
            problems[str(error)] = None
            value = "invalid"
        print(f"  {variable:<26} {value}{'' if variable in os.environ else ' (default)'}")
    with contextlib.suppress(npurt.NpurtError):  # a driver that cannot be imported is among the problems already
        if (selector := load_driver_class(settings.driver).visible_devices_variable) is not None:
            print(f"  {selector:<26} {os.environ.get(selector, 'all (default)')}")
    if problems:
        raise npurt.ConfigError("\n".join(problems))
    return 0


def _describe(settings: Settings, name: str) -> str:
    """Return a setting's value as text, or raise `ConfigError` if it is invalid."""
    value = getattr(settings, name)
    if name == "alloc_conf":
        variable, value = settings.allocator_string()
        parse_options(variable, value)
        return f"{value} from {variable}" if variable != "NPURT_ALLOC_CONF" else value or "none"
    if name == "cpu_memory":
        return format_size(value)
    if name == "timeout":
        return f"{value:g} s"
    if isinstance(value, bool):
        return "on" if value else "off"
    return _UNSET.get(name, "none") if value is None else str(value)
