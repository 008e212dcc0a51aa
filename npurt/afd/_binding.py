"""From a context back to the memory that its addresses point to."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npurt.afd._context import (
    ScheduleContext,
    own_fields,
)
from npurt.engine import Allocation, Owner, Runtime, Span


def find_memory(runtime: Runtime, address: int, nbytes: int) -> Span | None:
    """Return the bytes at an address, if all of them lie in one live device allocation."""
    for reference in list(runtime.allocations.values()):
        found = reference()
        if found and found.device and found.is_live and 0 <= address - found.address <= found.nbytes - nbytes:
            return Span(Owner(found), address, (nbytes,), np.dtype(np.uint8))
    return None


class Binding(NamedTuple):
    """What a context's allocation carries: its fixed fields, and the memory that they point to."""

    fields: ScheduleContext
    window: weakref.ref[Allocation] | None
    workspace: weakref.ref[Allocation] | None
    kept: Sequence[Owner]
    origin: Span | None = None
    """For a copy: the context that it was made from, whose stop it obeys too."""

    @classmethod
    def of(cls, runtime: Runtime, fields: ScheduleContext, kept: Sequence[Owner] = ()) -> Binding:
        spans = [find_memory(runtime, at, 1) for at in (own_fields(fields).token_info_buf, fields.ffn.layer_ids_buf)]
        window, workspace = (None if span is None else weakref.ref(span.owner.get()) for span in spans)
        return cls(fields, window, workspace, kept)
