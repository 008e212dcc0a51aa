"""Issuing a warning at a place in the user's program."""

from __future__ import annotations

import sys
import warnings

from npurt.driver._label import Site


def warn_at(site: Site, message: str, category: type[Warning]) -> None:
    """Issue a warning that filters see as coming from `site`. By Python's default, a repeat of it is not shown.

    Call it on the user's thread, within the user's call, so that a filter which makes it an error raises it there.

    Args:
        site: The place in the user's program, such as a label's.
        message: The warning's text.
        category: The warning's class.
    Raises:
        Warning: The program's filters make it an error.
    """
    frame = sys._getframe(1)
    while frame.f_code.co_filename != site[0] and frame.f_back is not None:
        frame = frame.f_back
    module, registry = str(frame.f_globals.get("__name__")), frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, site[0], site[1], module, registry)
