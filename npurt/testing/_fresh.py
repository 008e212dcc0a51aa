"""A runtime of its own for one block of code."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from npurt.config import Settings
from npurt.engine import end_runtime, print_lost_errors, replace_runtime


@contextmanager
def fresh_runtime(**settings: object) -> Iterator[None]:
    """Run the block on a new runtime, with empty caches and its own settings.

    A setting is named as its variable (`NPURT_CPU_MEMORY="1GiB"`) or without the prefix (`cpu_memory=...`);
    `None` unsets it. Ranks started in the block inherit them. On leaving, queued work is finished, an
    error that nobody waited for is raised, and the block's objects are closed.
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
    known = Settings.variables()
    variable = known.get(name.lower(), name.upper())
    if variable not in known.values() and not variable.startswith(("ASCEND_", "HCCL_", "PYTORCH_")):
        raise TypeError(f"fresh_runtime has no setting {name!r}; the settings are {', '.join(known)}")
    return variable


def _set_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
