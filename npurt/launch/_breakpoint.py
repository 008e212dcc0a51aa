"""`breakpoint()` in a rank that has no terminal, where pdb would read end-of-file and quit."""

from __future__ import annotations

import sys
from collections.abc import MutableMapping

_VARIABLE = "PYTHONBREAKPOINT"


def explain_breakpoints(environment: MutableMapping[str, str]) -> None:
    """Make `breakpoint()` say what to do, in the process that has this environment.

    Only Python's default hook reads the variable, so a debugger's own hook is left alone, as is the user's own value.
    """
    if not environment.get(_VARIABLE):
        environment[_VARIABLE] = f"{__name__}.{break_or_explain.__name__}"


def break_or_explain(*, header: str | None = None, **_: object) -> None:
    """Enter pdb if the rank has opened a terminal for itself, and otherwise raise `RuntimeError`."""
    if sys.stdin is None or sys.stdin.closed or not sys.stdin.isatty():
        raise RuntimeError(
            "breakpoint() needs the terminal, which this rank's process does not have. Start the ranks with "
            'npurt.spawn(..., mode="thread"), or with `npurt run` and stop on rank 0 only. To pass over '
            "breakpoints, set PYTHONBREAKPOINT=0"
        )
    import pdb

    if header is not None:
        print(header)
    pdb.Pdb().set_trace(sys._getframe(1))
