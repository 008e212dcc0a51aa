"""Control messages as bytes: msgpack, within a size limit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgpack

MAX_MESSAGE = 64 << 10
MAX_RANKS = 256


def new_encoder() -> Callable[[Any], bytes]:
    """Return a faster `encode`, for one thread at a time."""
    encoder: Callable[[Any], bytes] = msgpack.Packer(unicode_errors="backslashreplace").pack
    return encoder


def encode(message: Any) -> bytes:
    return new_encoder()(message)


def decode(data: bytes | memoryview) -> Any:
    """Return the message, with tuples for arrays. Raises `ValueError` for anything else."""
    try:
        return msgpack.unpackb(data, use_list=False, max_array_len=4 * MAX_RANKS)
    except (TypeError, msgpack.UnpackException) as error:
        raise ValueError(str(error)) from error


def has_form(message: Any, *types: type) -> bool:
    """Return whether a message from an unproven source is a tuple of exactly these types."""
    return type(message) is tuple and tuple(map(type, message)) == types
