"""Finding ATen's operators, and keeping registrations alive."""

from __future__ import annotations

import functools
from typing import Any

import torch

libraries: list[Any] = []
"""A registration lasts as long as its library object."""


def new_library(namespace: str, kind: str = "IMPL") -> Any:
    """Return a `torch.library.Library` whose registrations last for the rest of the process."""
    libraries.append(torch.library.Library(namespace, kind))
    return libraries[-1]


@functools.cache
def overload(name: str) -> Any:
    """Return an ATen operator by a name such as "add.Tensor"."""
    packet, _, suffix = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), suffix or "default")
