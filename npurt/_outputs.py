"""The one check that every file which npurt writes goes through, so that no output replaces a file of another kind."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

_OPENING_BYTES = 1024


class OutputKind(NamedTuple):
    """A kind of file, which is recognised by its contents and never by its name."""

    name: str
    """As messages call it, such as "a PNG image"."""
    opening: bytes
    """A regular expression for how such a file begins."""


def check_output(path: str | os.PathLike[str], kind: OutputKind) -> None:
    """Raise `OSError` unless a file of `kind` may be written at `path`. It changes nothing.

    The path may be new, or hold an empty file or one of the same kind. Devices and pipes have no contents to lose.
    """
    path = os.fspath(path)
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path):
        raise IsADirectoryError(f"cannot write {path!r}: it is a folder; name a file")
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot write {path!r}: its folder does not exist")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise PermissionError(f"cannot write {path!r}: permission denied; name a file elsewhere")
    if os.path.isfile(path):
        with open(path, "rb") as file:
            opening = file.read(_OPENING_BYTES)
        if opening and not re.match(kind.opening, opening, re.DOTALL):
            raise FileExistsError(
                f"writing {kind.name} would overwrite {path!r}, which is not one; name another file, or delete that one"
            )
