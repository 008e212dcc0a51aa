"""A runtime of its own for one block of code."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from npurt.config import Settings
from npurt.driver import driver_names, load_driver_class
from npurt.engine import end_runtime, print_lost_errors, replace_runtime
from npurt.errors import DriverError


@contextmanager
def fresh_runtime(**settings: object) -> Iterator[None]:
    """Run a `with` block on a new runtime, with empty caches and its own settings.

    The runtime is replaced for the whole process, and ranks started in the block inherit its settings. Leaving the
    block waits for queued work, closes the objects made in it, and restores the earlier runtime. If the block raises,
    its communicators are aborted instead of waited for.

    Args:
        **settings: Environment variables to set, by full name (`NPURT_CPU_MEMORY="1GiB"`) or without the prefix
            (`cpu_memory="1GiB"`). `None` unsets one. Names that start with `PYTORCH_` work too, and so do those of an
            installed driver's vendor, such as `ASCEND_` and `HCCL_`.

    Returns:
        A context manager.

    Raises:
        TypeError: There is no such setting. It is raised on entering the block.
        NpurtError: Queued work failed and nothing waited for it. It is raised on leaving the block.

    Example:
        >>> with npurt.testing.fresh_runtime(cpu_devices=2):
        ...     npurt.device_count()
        2
    """
    variables = {_variable(name): None if value is None else str(value) for name, value in settings.items()}
    saved = {name: os.environ.get(name) for name in variables}
    outer = replace_runtime(None)
    try:
        _set_environment(variables)
        try:
            yield
        except BaseException as error:
            print_lost_errors(end_runtime(error))
            raise
        lost = end_runtime()
        if lost:
            print_lost_errors(lost[1:])
            raise lost[0]
    finally:
        replace_runtime(outer)
        _set_environment(saved)


def _variable(name: str) -> str:
    """Return the environment variable that a keyword of `fresh_runtime` stands for."""
    known = Settings.variables()
    variable = known.get(name.lower(), name.upper())
    if variable not in known.values() and not variable.startswith(("PYTORCH_", *_driver_prefixes())):
        raise TypeError(f"fresh_runtime has no setting {name!r}; the settings are {', '.join(known)}")
    return variable


def _driver_prefixes() -> list[str]:
    """Return the prefixes that the installed drivers declare, so that one test can serve whichever is in use."""
    prefixes: list[str] = []
    for name in driver_names():
        with suppress(DriverError):
            prefixes += load_driver_class(name).variable_prefixes
    return prefixes


def _set_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
