"""The link from a schedule context back to the memory that its addresses point to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npurt.afd._context import ScheduleContext, own_fields
from npurt.engine import Allocation, Owner, Runtime
from npurt.runtime import ArraySpan


def find_memory(runtime: Runtime, address: int, nbytes: int) -> ArraySpan | None:
    """Return the bytes at an address, if all of them lie in one live device allocation."""
    owner = runtime.allocations.find(address, nbytes)
    return None if owner is None else ArraySpan(owner, address, (nbytes,), np.dtype(np.uint8))


class Binding(NamedTuple):
    """What a context's allocation carries: its fixed fields, and the memory that they point to."""

    fields: ScheduleContext
    window: Allocation | None
    workspace: Allocation | None
    kept: Sequence[Owner]
    """What the context keeps alive. A window given by its address is only borrowed, and is not among these."""
    origin: ArraySpan | None = None
    """For a copy: the context that it was made from, whose stop it obeys too."""

    @classmethod
    def of(cls, runtime: Runtime, fields: ScheduleContext, kept: Sequence[Owner] = ()) -> Binding:
        spans = [find_memory(runtime, at, 1) for at in (own_fields(fields).token_info_buf, fields.ffn.layer_ids_buf)]
        window, workspace = (None if span is None else span.allocation for span in spans)
        return cls(fields, window, workspace, kept)
