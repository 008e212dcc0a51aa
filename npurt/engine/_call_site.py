"""Finding the line of the user's program that made a call."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import warnings

from npurt.driver import Site

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_USERS_IN_PACKAGE = (os.path.join(_PACKAGE, "cli"), os.path.join(_PACKAGE, "testing", "conformance"))


class _IsOurs(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        is_ours = file.startswith(_PACKAGE) and not file.startswith(_USERS_IN_PACKAGE)
        self[file] = is_ours = is_ours or file == contextlib.__file__
        return is_ours


_is_ours = _IsOurs()


def call_site() -> Site:
    """Return the innermost frame outside npurt. It avoids `traceback`, which costs more than an operation."""
    frame = sys._getframe(1)
    while _is_ours[frame.f_code.co_filename] and frame.f_back is not None:
        frame = frame.f_back
    code = frame.f_code
    return code.co_filename, frame.f_lineno, code.co_name


def raising_site(error: BaseException) -> Site | None:
    """Return the innermost frame of an exception's traceback that is outside npurt and its drivers."""
    sites = [
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not _is_ours[frame.f_code.co_filename] and not frame.f_globals.get("__name__", "").startswith("npurt_")
    ]
    return sites[-1] if sites else None


def warn_at(site: Site, message: str, category: type[Warning]) -> None:
    """Issue a warning that filters see as coming from `site`."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename != site[0] and frame.f_back is not None:
        frame = frame.f_back
    warnings.warn_explicit(message, category, site[0], site[1], str(frame.f_globals.get("__name__")))
