"""A kernel's stated cost, which `npurt predict` uses in place of what it cannot see."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from npurt.engine import Workload
from npurt.runtime._arguments import describe
from npurt.runtime._array_span import ArraySpan


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What a kernel would ask of a real device, for `@npurt.kernel(cost=...)` and `npurt predict`.

    Args:
        flops: Its floating-point operations. They count as matrix arithmetic, in the dtype of its first float array.
        nbytes: The bytes that it reads plus those that it writes. By default, the size of its arrays.

    Raises:
        TypeError: One of them is not a number.
        ValueError: One of them is negative or not finite.

    Example:
        >>> @npurt.kernel(writes=["out"], cost=lambda out, a, b: npurt.Cost(flops=2 * out.size * len(b)))
        ... def product(out, a, b):
        ...     out[:] = a @ b
    """

    flops: float = 0
    nbytes: float | None = None

    def __post_init__(self) -> None:
        _as_amount("Cost: flops", self.flops)
        _as_amount("Cost: nbytes", 0 if self.nbytes is None else self.nbytes)


CostLike = float | Cost | Callable[..., float | Cost]


def _as_amount(name: str, value: object, wanted: str = "a number") -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {wanted}, not {describe(value)}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value}")
    return float(value)


def as_workload(name: str, cost: object, arrays: Sequence[ArraySpan]) -> Workload:
    """Return the workload of the kernel `name`, given a cost in seconds or as a `Cost`."""
    if not isinstance(cost, Cost):
        return Workload("unknown", seconds=_as_amount(f"{name}: cost", cost, "seconds or an npurt.Cost"))
    dtype = next((span.dtype.name for span in arrays if span.is_floating), "float16")
    return Workload("matrix", float(cost.flops), dtype, None if cost.nbytes is None else float(cost.nbytes))
