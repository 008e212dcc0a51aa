"""Finding the allocations behind the raw addresses in a schedule context."""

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
    """The host's record of a context: the fields that never change, and the allocations that they point to.

    It is attached to the context's allocation, so an operator that is given only the array can find it.
    """

    fields: ScheduleContext
    window: Allocation | None
    workspace: Allocation | None
    kept: Sequence[Owner]
    """What the context keeps alive. A window given by its address is only borrowed, and is not among these."""
    origin: ArraySpan | None = None
    """For a copy of a context: the original, whose run flag stops the copy too."""

    @classmethod
    def of(cls, runtime: Runtime, fields: ScheduleContext, kept: Sequence[Owner] = ()) -> Binding:
        """Make a binding by looking up the addresses. One outside every live allocation is `None`."""
        spans = [find_memory(runtime, at, 1) for at in (own_fields(fields).token_info_buf, fields.ffn.layer_ids_buf)]
        window, workspace = (None if span is None else span.allocation for span in spans)
        return cls(fields, window, workspace, kept)
