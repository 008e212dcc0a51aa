"""Finding the user's call stack."""

from __future__ import annotations

import contextlib
import enum
import itertools
import os
import sys
import traceback
from contextvars import ContextVar
from types import CodeType, FrameType

from npurt.driver import CallStack, Site

annotation: ContextVar[str] = ContextVar("npurt annotation", default="")
"""The names of the `annotate` blocks that the caller is in, joined by slashes."""

_MAX_FRAMES = 12
_MAX_CACHED_STACKS = 1 << 14
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_USERS_IN_PACKAGE = (os.path.join(_PACKAGE, "cli"), os.path.join(_PACKAGE, "testing", "conformance"))
_libraries = [contextlib.__file__]
_shown: list[str] = []
_RUNNERS = ("/threading.py", "/runpy.py", "<frozen runpy>", "/_pytest/", "/IPython/core/", "/unittest/case.py")


class _Origin(enum.Enum):
    USER = enum.auto()
    NPURT = enum.auto()
    LIBRARY = enum.auto()
    """contextlib, or a front end's framework. Its frames lie between the user's and either npurt's or more of those."""
    SHOWN = enum.auto()
    """A part of a library that queues so much for one line of the user's that its own line is needed too."""
    RUNNER = enum.auto()
    """What starts the user's code. It and its callers would only make a stack longer."""


_USER, _NPURT, _LIBRARY, _SHOWN, _RUNNER = _Origin
_SKIPPED = (_NPURT, _LIBRARY, _SHOWN)


class _Origins(dict[str, _Origin]):
    """Whose code each file is. A file is looked at once."""

    def __missing__(self, file: str) -> _Origin:
        origin = _USER
        if file.startswith(tuple(_shown)):
            origin = _SHOWN
        elif file.startswith(tuple(_libraries)):
            origin = _LIBRARY
        elif file.startswith(_PACKAGE) and not file.startswith(_USERS_IN_PACKAGE):
            origin = _NPURT
        elif any(runner in file for runner in _RUNNERS):
            origin = _RUNNER
        self[file] = origin
        return origin


_origins = _Origins()


class _Node:
    """A call stack in a tree of them, whose children are the same stack with one more caller."""

    __slots__ = ("children", "code", "depth", "is_complete", "stack")

    def __init__(self, stack: CallStack, code: CodeType, depth: int, *, is_complete: bool) -> None:
        self.stack = stack
        self.code = code
        """It is kept alive because its `id` is in the node's key."""
        self.depth = depth
        self.is_complete = is_complete
        """Whether further callers are left out."""
        self.children: dict[tuple[int, int], _Node] = {}


_roots: dict[tuple[int, int, str, tuple[int, int] | None], _Node] = {}
_new_nodes = itertools.count(1)


def skip_folders(*folders: str) -> None:
    """Leave the frames of the files in these folders out of all call stacks from now on."""
    _libraries.extend(os.path.join(folder, "") for folder in folders)
    _origins.clear()
    _roots.clear()


def show_folders(*folders: str) -> None:
    """Like `skip_folders`, but keep the innermost frame in them as a stack's `inside`. Their code must stay loaded."""
    _shown.extend(os.path.join(folder, "") for folder in folders)
    skip_folders()


def call_site() -> Site:
    """Return the innermost frame outside npurt, as a `CallStack` with its callers.

    Every operation calls this, and finding a frame's line number takes time in proportion to its function's length.
    So a stack is identified by its frames' code and instruction offsets, and is built only the first time.
    """
    frame, inside = sys._getframe(1), None
    while (origin := _origins[(code := frame.f_code).co_filename]) in _SKIPPED and frame.f_back is not None:
        if origin is _SHOWN and inside is None:
            inside = frame
        frame = frame.f_back
    key = (id(code), frame.f_lasti, annotation.get(), inside and (id(inside.f_code), inside.f_lasti))
    node = _roots.get(key) or _roots.setdefault(
        key, _new_node(CallStack(_site_of(frame), (), key[2], inside and _site_of(inside)), code, 1)
    )
    caller = frame.f_back
    while caller is not None and not node.is_complete:
        node = node.children.get((id(caller.f_code), caller.f_lasti)) or _add_caller(node, caller)
        caller = caller.f_back
    return node.stack


def _add_caller(node: _Node, frame: FrameType) -> _Node:
    stack, origin = node.stack, _origins[frame.f_code.co_filename]
    if origin is _USER:
        stack = CallStack(stack, (*stack.callers, _site_of(frame)), stack.annotation, stack.inside)
    depth = {_USER: node.depth + 1, _LIBRARY: node.depth, _SHOWN: node.depth}.get(origin, _MAX_FRAMES)
    return node.children.setdefault((id(frame.f_code), frame.f_lasti), _new_node(stack, frame.f_code, depth))


def _new_node(stack: CallStack, code: CodeType, depth: int) -> _Node:
    if not next(_new_nodes) % _MAX_CACHED_STACKS:
        _roots.clear()
    return _Node(stack, code, depth, is_complete=depth >= _MAX_FRAMES)


def _site_of(frame: FrameType) -> Site:
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name


def raising_site(error: BaseException) -> Site | None:
    """Return the innermost frame of an exception's traceback that is outside npurt and its drivers."""
    sites = [
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if _origins[frame.f_code.co_filename] not in _SKIPPED
        and not (frame.f_globals.get("__package__") or "").startswith("npurt_")
    ]
    return sites[-1] if sites else None
