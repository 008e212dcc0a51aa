"""Tokens in a dry run. The operators route them and set flags as ever, but move only those that have values.

A token without values is sent as NaN, by which its receiver knows it. A large window gets no tokens at all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from npurt.afd._operator_context import OperatorContext, Values
from npurt.engine import NAN_BYTE, Contents


def run_dry(
    body: Callable[[OperatorContext], object],
    reads: Sequence[Contents],
    writes: Sequence[Contents],
    context: OperatorContext,
) -> None:
    """Run an operator with zeros for missing numbers. Its outputs have values, unless it marks them otherwise."""
    for contents in reads:
        contents.fill()
    for contents in writes:
        contents.mark(are_computed=True)
    body(context)


def missing_tokens(rows: int, nbytes: int) -> Values:
    """Return the records that stand for tokens without values. They take no memory."""
    return np.broadcast_to(np.uint8(NAN_BYTE), (rows, nbytes))


def have_values(context: OperatorContext, records: Values, rows: Values | slice) -> bool:
    """Return whether some of the records in this rank's window all have values, as they do outside a dry run."""
    return not context.is_dry or (
        context.holds_tokens(context.window) and not (records[rows] == NAN_BYTE).all(axis=1).any()
    )


def spread_evenly(expert_ids: Values, experts: int) -> Values:
    """Return ids in place of ones that were never computed, which give each expert an equal share."""
    return np.arange(expert_ids.size).reshape(expert_ids.shape) % experts
