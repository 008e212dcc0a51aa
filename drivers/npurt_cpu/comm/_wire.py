"""The encoding of control messages, which is msgpack with limits on size. Decoding never runs code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgpack

MAX_MESSAGE = 64 << 10
"""The most bytes in one control message."""
MAX_RANKS = 256


def new_encoder() -> Callable[[Any], bytes]:
    """Return a function like `encode` that is faster because it reuses its buffer. It is not thread-safe."""
    encoder: Callable[[Any], bytes] = msgpack.Packer(unicode_errors="backslashreplace").pack
    return encoder


def encode(message: Any) -> bytes:
    return new_encoder()(message)


def decode(data: bytes | memoryview) -> Any:
    """Return the message, with tuples for arrays. Raise `ValueError` if the bytes are not a valid message."""
    try:
        return msgpack.unpackb(data, use_list=False, max_array_len=4 * MAX_RANKS)
    except (TypeError, msgpack.UnpackException) as error:
        raise ValueError(str(error)) from error


def has_form(message: Any, *types: type) -> bool:
    """Return whether a message is a tuple of exactly these types. Use it on whatever is not yet authenticated."""
    return type(message) is tuple and tuple(map(type, message)) == types
