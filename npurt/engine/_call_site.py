"""Finding the user's call stack, and issuing warnings there."""

from __future__ import annotations

import contextlib
import enum
import os
import sys
import traceback
import warnings
from contextvars import ContextVar
from types import CodeType, FrameType

from npurt.driver import CallStack, Site

annotation: ContextVar[str] = ContextVar("npurt annotation", default="")
"""The names of the `annotate` blocks that the caller is in, joined by slashes."""

_MAX_FRAMES = 12
_MAX_CACHED_STACKS = 1 << 14
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_USERS_IN_PACKAGE = (os.path.join(_PACKAGE, "cli"), os.path.join(_PACKAGE, "testing", "conformance"))
_RUNNERS = ("/threading.py", "/runpy.py", "<frozen runpy>", "/_pytest/", "/IPython/core/", "/unittest/case.py")


class _Origin(enum.Enum):
    USER = enum.auto()
    NPURT = enum.auto()
    CONTEXTLIB = enum.auto()
    """Its frames lie between a `with` statement and either npurt or the user's own code."""
    RUNNER = enum.auto()
    """What starts the user's code. It and its callers would only make a stack longer."""


_USER, _NPURT, _CONTEXTLIB, _RUNNER = _Origin


class _Origins(dict[str, _Origin]):
    """Whose code each file is. A file is looked at once."""

    def __missing__(self, file: str) -> _Origin:
        origin = _USER
        if file.startswith(_PACKAGE) and not file.startswith(_USERS_IN_PACKAGE):
            origin = _NPURT
        elif file == contextlib.__file__:
            origin = _CONTEXTLIB
        elif any(runner in file for runner in _RUNNERS):
            origin = _RUNNER
        self[file] = origin
        return origin


_origins = _Origins()
_stacks: dict[tuple[object, ...], tuple[CallStack, list[CodeType]]] = {}
"""Each entry keeps its code objects alive, since its key holds their `id`."""


def call_site() -> Site:
    """Return the innermost frame outside npurt, as a `CallStack` with its callers.

    Every operation calls this, and finding a frame's line number takes time in proportion to its function's length.
    So a stack is identified by its frames' code and instruction offsets, and is built only the first time.
    """
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        (origin := _origins[frame.f_code.co_filename]) is _NPURT or origin is _CONTEXTLIB
    ):
        frame = frame.f_back
    key: tuple[object, ...] = (annotation.get(), id(frame.f_code), frame.f_lasti)
    caller, depth = frame.f_back, 1
    while caller is not None and depth < _MAX_FRAMES:
        key += (id(caller.f_code), caller.f_lasti)
        caller, depth = caller.f_back, depth + 1
    entry = _stacks.get(key)
    if entry is None:
        if len(_stacks) >= _MAX_CACHED_STACKS:
            _stacks.clear()
        entry = _stacks[key] = _build_stack(frame, depth)
    return entry[0]


def _build_stack(innermost: FrameType, depth: int) -> tuple[CallStack, list[CodeType]]:
    frames = [innermost]
    while len(frames) < depth and frames[-1].f_back is not None:
        frames.append(frames[-1].f_back)
    callers = []
    for frame in frames[1:]:
        origin = _origins[frame.f_code.co_filename]
        if origin is _USER:
            callers.append(_site_of(frame))
        elif origin is not _CONTEXTLIB:
            break
    return CallStack(_site_of(innermost), callers, annotation.get()), [frame.f_code for frame in frames]


def _site_of(frame: FrameType) -> Site:
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name


def raising_site(error: BaseException) -> Site | None:
    """Return the innermost frame of an exception's traceback that is outside npurt and its drivers."""
    sites = [
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if _origins[frame.f_code.co_filename] not in (_NPURT, _CONTEXTLIB)
        and not (frame.f_globals.get("__package__") or "").startswith("npurt_")
    ]
    return sites[-1] if sites else None


def warn_at(site: Site, message: str, category: type[Warning]) -> None:
    """Issue a warning that filters see as coming from `site`. By Python's default, a repeat of it is not shown."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename != site[0] and frame.f_back is not None:
        frame = frame.f_back
    module, registry = str(frame.f_globals.get("__name__")), frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, site[0], site[1], module, registry)
