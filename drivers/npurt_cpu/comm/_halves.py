"""Sums of float16 and bfloat16 by integer shifts and masks, which NumPy vectorises, unlike its conversions.

Each gives the bits that summing in float32, in order, and rounding once to nearest-even would.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from npurt.driver import is_below, is_bfloat16, widen_scaled

Vector = np.ndarray[Any, Any]
_MIN_SIZE = 2048  # below this, the cost of a dozen calls outweighs the gain
_HIGH = np.uint32(0xFFFF0000)


def try_sum(out: Vector, sources: Sequence[Vector], scratch: Vector) -> bool:
    """Sum into `out`, which may be a source. Return false, with nothing done, for what needs the general way.

    `scratch` has 8 bytes for each element.
    """
    if out.size < _MIN_SIZE or out.size % 2:
        return False
    words = scratch.view(np.uint32)
    if is_bfloat16(out.dtype):
        _sum_bfloat16(out.view(np.uint32), [source.view(np.uint32) for source in sources], *words.reshape(4, -1)[:3])
        return True
    limit = _safe_magnitude(len(sources))
    if not all(is_below(source, limit) for source in sources):
        return False
    _sum_float16(out, sources, *words.reshape(2, -1))
    return True


@functools.cache
def _safe_magnitude(count: int) -> int:
    """Return the bits of a float16 so small that `count` values below it cannot overflow."""
    return int(np.float16(65000 / count).view(np.uint16))


def _sum_float16(out: Vector, sources: Sequence[Vector], bits: Vector, spare: Vector) -> None:
    # Scaled by 2**-112, float16's subnormals are float32's, so they need no case of their own.
    total = widen_scaled(sources[0], bits)
    for source in sources[1:]:
        total += widen_scaled(source, spare)
    _round_off(bits, 13, spare)
    np.subtract(bits, 0x70000000, out=spare)  # moves a sign down to bit 28, and wraps round where there is none
    np.minimum(bits, spare, out=bits)
    bits >>= 13
    np.copyto(out.view(np.uint16), bits, "unsafe")


def _sum_bfloat16(out: Vector, sources: Sequence[Vector], high: Vector, low: Vector, spare: Vector) -> None:
    """Each word holds two values, and either half of it, with the rest cleared, is a float32."""
    for bits, extract, operand in ((high, np.bitwise_and, _HIGH), (low, np.left_shift, np.uint32(16))):
        total = extract(sources[0], operand, out=bits).view(np.float32)
        for source in sources[1:]:
            total += extract(source, operand, out=spare).view(np.float32)
        _round_off(bits, 16, spare)
    high &= _HIGH
    low >>= 16
    np.bitwise_or(high, low, out=out)


def _round_off(bits: Vector, dropped: int, spare: Vector) -> None:
    """Add to `bits` what makes cutting off the low ones round to nearest, ties to even."""
    np.right_shift(bits, dropped, out=spare)
    spare &= 1
    bits += spare
    bits += (1 << dropped - 1) - 1
