"""The collectives that reduce, with what torch_npu adds to HCCL's: more dtypes, averages and pre-multiplied sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from npurt.pytorch.distributed._channel import Channel
from npurt.runtime import Array

_OPS = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max", "PREMUL_SUM": "sum"}


class Reduction(NamedTuple):
    """One of torch's `ReduceOp`s."""

    op: Any
    """npurt's name for it."""
    factor: Any = None
    """For a pre-multiplied sum, a number or a tensor of one element."""

    @classmethod
    def of(cls, options: Any) -> Reduction:
        """Read a call's options, or the `ReduceOp` or `None` that was passed in their place."""
        op = dist.ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
        name = getattr(op, "op", op).name
        if name not in _OPS:
            raise RuntimeError(f"Cannot use ReduceOp.{name} with HCCL; it has {', '.join(_OPS)}")
        return cls(_OPS[name], op.__getstate__()[1] if name == "PREMUL_SUM" else None)

    def run(self, channel: Channel, inputs: Sequence[Any], output: Any, collective: Callable[..., object]) -> None:
        """Queue `collective(x, out, op=, stream=)` from the `inputs`, joined, to `output`, which may be `None`."""
        dtype = inputs[0].dtype
        wide = torch.int32 if dtype in (torch.bool, torch.uint8) else dtype  # HCCL reduces neither
        divides = self.op == "avg" and not (dtype.is_floating_point or dtype.is_complex)
        is_staged = len(inputs) > 1 or wide != dtype or self.factor is not None
        source = channel.pack(inputs, wide) if is_staged else inputs[0]
        if isinstance(self.factor, torch.Tensor) and not self.factor.is_cpu:
            channel.compute(_multiply, [source, self.factor], [source])
        elif self.factor is not None:
            channel.compute(partial(_multiply, factor=float(self.factor)), [source], [source])
        is_direct = output is None or (wide == dtype and (output is source or output.is_contiguous()))
        target = output if is_direct else channel.temporary(output.numel(), wide)
        out: Array | None = None if target is None else channel.target(target)
        x = out if source is target else channel.source(source)
        collective(x, out, op="sum" if divides else self.op, stream=channel.stream)
        if divides and target is not None:
            channel.compute(partial(_divide, channel.comm.size), [target], [target])
        if not is_direct:
            channel.unpack(target, [output])


def _multiply(reads: Sequence[Any], writes: Sequence[Any], factor: float | None = None) -> None:
    writes[0].copy_(reads[0] * (reads[1].reshape(()) if factor is None else factor))


def _divide(ranks: int, reads: Sequence[Any], writes: Sequence[Any]) -> None:
    writes[0].div_(ranks, rounding_mode="trunc")
