"""Control messages as bytes: msgpack, within a size limit."""

from __future__ import annotations

from typing import Any

import msgpack

MAX_MESSAGE = 64 << 10
MAX_RANKS = 256


def encode(message: Any) -> bytes:
    data: bytes = msgpack.packb(message, unicode_errors="backslashreplace")
    return data


def decode(data: bytes | memoryview) -> Any:
    """Return the message, with tuples for arrays. Raises `ValueError` for anything else."""
    try:
        return msgpack.unpackb(data, use_list=False)
    except (TypeError, msgpack.UnpackException) as error:
        raise ValueError(str(error)) from error


def has_form(message: Any, *types: type) -> bool:
    """Return whether a message from an unproven source is a tuple of exactly these types."""
    return type(message) is tuple and tuple(map(type, message)) == types
