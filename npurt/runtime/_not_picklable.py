"""The base of the public classes whose objects belong to one process."""

from __future__ import annotations

from typing import NoReturn


class NotPicklable:
    """A base for objects that mean nothing in another process, and so refuse to be pickled or copied."""

    __slots__ = ()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot be pickled or copied: it belongs to this process. Between processes, pass "
            "plain values, such as x.numpy() for an array"
        )
