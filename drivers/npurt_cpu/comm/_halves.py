"""Fast sums of float16 and bfloat16.

NumPy converts these types one element at a time, but it vectorises integer shifts and masks, so the conversions
here are made of those. The result has the same bits as summing in float32, in order, and rounding once to
nearest-even.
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
    """Sum the sources into `out`, which may be one of them. `scratch` must have 8 bytes for each element.

    Return false, having done nothing, if the arrays are short, have an odd length, or could overflow float16.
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
    """Sum values that are known not to overflow. `bits` and `spare` are temporaries, with a word for each value."""
    # Scaling by 2**-112 maps float16's subnormals onto float32's, so they need no special case.
    total = widen_scaled(sources[0], bits)
    for source in sources[1:]:
        total += widen_scaled(source, spare)
    _round_off(bits, 13, spare)
    np.subtract(bits, 0x70000000, out=spare)  # moves a sign down to bit 28, and wraps round where there is none
    np.minimum(bits, spare, out=bits)
    bits >>= 13
    np.copyto(out.view(np.uint16), bits, "unsafe")


def _sum_bfloat16(out: Vector, sources: Sequence[Vector], high: Vector, low: Vector, spare: Vector) -> None:
    """Sum arrays that are viewed as 32-bit words, each of which holds two values.

    A bfloat16 is the top half of a float32. So a mask widens the high value of a word, and a shift the low one.
    """
    for bits, extract, operand in ((high, np.bitwise_and, _HIGH), (low, np.left_shift, np.uint32(16))):
        total = extract(sources[0], operand, out=bits).view(np.float32)
        for source in sources[1:]:
            total += extract(source, operand, out=spare).view(np.float32)
        _round_off(bits, 16, spare)
    high &= _HIGH
    low >>= 16
    np.bitwise_or(high, low, out=out)


def _round_off(bits: Vector, dropped: int, spare: Vector) -> None:
    """Add a bias to `bits`, so that cutting off the `dropped` low bits rounds to nearest, with ties to even."""
    np.right_shift(bits, dropped, out=spare)
    spare &= 1
    bits += spare
    bits += (1 << dropped - 1) - 1
