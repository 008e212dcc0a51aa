"""The allocator string: torch_npu's grammar, checked strictly."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from npurt.errors import ConfigError, ConfigWarning

MIB = 1 << 20
UNLIMITED = 1 << 63
_SLOTS = 16
_PAIR = re.compile(r"([^:,\[\]]+):(\[[^\[\]]*\]|[^:,\[\]]+)(?:,|$)")


class AllocatorOptions(NamedTuple):
    """The parsed string. Sizes are in bytes."""

    max_split_size: int = UNLIMITED
    max_non_split_rounding: int = 20 * MIB
    large_segment_size: int = 20 * MIB
    segment_size: int = 20 * MIB
    base_addr_aligned: int = 16 << 10
    page_size: int | None = None
    roundup_power2_divisions: tuple[int, ...] = (0,) * _SLOTS
    garbage_collection_threshold: float | None = None
    per_process_memory_fraction: float = 1.0
    expandable_segments: bool = False
    multi_stream_lazy_reclaim: bool = False
    throw_on_npumalloc_oom: bool = False
    pin_memory_expandable_segments: bool = False
    pinned_max_round_threshold: int = UNLIMITED
    pinned_max_cached_size: int = UNLIMITED

    def divisions(self, nbytes: int) -> int:
        """Return into how many steps the power-of-two interval that holds `nbytes` is divided."""
        return self.roundup_power2_divisions[_slot(nbytes // MIB)]


def _slot(megabytes: int) -> int:
    return min(max(megabytes.bit_length() - 1, 0), _SLOTS - 1)


def _integer(text: str, low: int = 0, high: float = math.inf) -> int:
    if not re.fullmatch(r"\+?\d{1,20}", text, re.ASCII) or not low <= int(text) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"expected a whole number {bounds}, without a unit")
    return int(text)


def _boolean(text: str) -> bool:
    if text not in ("True", "False"):
        raise ValueError("write True or False, exactly so; torch_npu takes no other spelling")
    return text == "True"


def _alignment(text: str) -> int:
    if text != text.lstrip("0") and text != "0":
        raise ValueError("torch_npu takes no leading zero here")
    return _integer(text, 0, 16) << 10


def _megabytes(low: int = 0, high: float = math.inf) -> Callable[[str], int]:
    return lambda text: min(_integer(text, low, high) * MIB, UNLIMITED)


def _fraction(text: str, *, inclusive: bool) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (0 <= value <= 1 if inclusive else 0 < value < 1):
        raise ValueError(f"expected a number between 0 and 1, {'inclusive' if inclusive else 'exclusive'}")
    return value


def _power_of_two(text: str, low: int) -> int:
    value = _integer(text, low)
    if value & (value - 1):
        raise ValueError(f"{value} is not a power of two")
    return value


def _divisions(text: str) -> tuple[int, ...]:
    if not text.startswith("["):
        return (_power_of_two(text, 0),) * _SLOTS
    slots = [0] * _SLOTS
    previous = None
    for entry in filter(None, text[1:-1].split(",")):
        key, colon, value = entry.partition(":")
        if not colon:
            raise ValueError(f"{entry!r} is not size:divisions; expected a list like [256:1,512:2,>:4]")
        divisions = _power_of_two(value, 0)
        if key == ">":
            filled = range((previous or 0) + 1, _SLOTS)
        else:
            slot = _slot(_power_of_two(key, 1))
            filled = range(0 if previous is None else slot, slot + 1)
            previous = slot
        for index in filled:
            slots[index] = divisions
    return tuple(slots)


def _page_size(text: str) -> int:
    if text != "1g":
        raise ValueError("the only page size is 1g")
    return 1 << 30


_PARSERS: dict[str, Callable[[str], Any]] = {
    "max_split_size_mb": _megabytes(),
    "max_non_split_rounding_mb": _megabytes(),
    "large_segment_size_mb": _megabytes(11),
    "segment_size_mb": _megabytes(20, 512),
    "base_addr_aligned_kb": _alignment,
    "page_size": _page_size,
    "roundup_power2_divisions": _divisions,
    "garbage_collection_threshold": lambda text: _fraction(text, inclusive=False),
    "per_process_memory_fraction": lambda text: _fraction(text, inclusive=True),
    "expandable_segments": _boolean,
    "multi_stream_lazy_reclaim": _boolean,
    "throw_on_npumalloc_oom": _boolean,
    "pin_memory_expandable_segments": _boolean,
    "pinned_max_round_threshold_mb": _megabytes(),
    "pinned_max_cached_size_mb": _megabytes(),
}
_WITHOUT_EFFECT: dict[str, Callable[[str], Any]] = {
    "release_lock_on_npumalloc": _boolean,
    "pinned_use_background_threads": _boolean,
    "pinned_mem_register": _boolean,
    "pinned_reserve_segment_size_mb": _megabytes(),
}


_CHANGEABLE = (
    "expandable_segments",
    "max_non_split_rounding_mb",
    "max_split_size_mb",
    "per_process_memory_fraction",
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "release_lock_on_npumalloc",
    "throw_on_npumalloc_oom",
)
_RESET_BY_A_CHANGE = ("max_split_size", "garbage_collection_threshold", "roundup_power2_divisions")


def parse_options(variable: str, text: str) -> AllocatorOptions:
    """Read the string that `variable` holds, or raise a `ConfigError` that names the option at fault."""
    return _apply(AllocatorOptions(), variable, text, _PARSERS | _WITHOUT_EFFECT)


def change_options(options: AllocatorOptions, caller: str, text: str) -> AllocatorOptions:
    """Apply a string while the program runs. As in torch_npu, it may hold only some options, and resets some others."""
    if not text.strip():
        return options
    base = options._replace(**{name: AllocatorOptions._field_defaults[name] for name in _RESET_BY_A_CHANGE})
    return _apply(base, caller, text, {key: (_PARSERS | _WITHOUT_EFFECT)[key] for key in _CHANGEABLE})


def _apply(
    base: AllocatorOptions, variable: str, text: str, parsers: dict[str, Callable[[str], Any]]
) -> AllocatorOptions:
    try:
        values: dict[str, Any] = {
            "large_segment_size_mb": base.large_segment_size,
            "expandable_segments": base.expandable_segments,
            "pin_memory_expandable_segments": base.pin_memory_expandable_segments,
        } | _read_pairs("".join(text.split()), parsers)
        _check_together(values)
    except ValueError as error:
        raise ConfigError(f"{variable}={text[:200]!r}: {error}") from None
    idle = [key for key in _WITHOUT_EFFECT if values.pop(key, None)]
    if values.get("pin_memory_expandable_segments"):
        idle += [key for key in values if key.startswith("pinned_max_")]
    for key in idle:
        warnings.warn(f"{variable}: {key} is accepted but has no effect here", ConfigWarning, stacklevel=2)
    values.setdefault("max_non_split_rounding_mb", values["large_segment_size_mb"])
    return base._replace(**{key.removesuffix("_mb").removesuffix("_kb"): value for key, value in values.items()})


def _read_pairs(text: str, parsers: dict[str, Callable[[str], Any]]) -> dict[str, Any]:
    values = {}
    position = 0
    while position < len(text):
        match = _PAIR.match(text, position)
        if match is None:
            raise ValueError(f"cannot read {text[position:][:60]!r}; write option:value pairs with commas between")
        key, value = match.groups()
        if key not in parsers:
            raise ValueError(
                f"{key[:60]!r} is not an option; the options, in lower case, are {', '.join(sorted(parsers))}"
            )
        try:
            values[key] = parsers[key](value)
        except ValueError as error:
            raise ValueError(f"{key} cannot be {value[:60]!r}: {error}") from None
        position = match.end()
    return values


def _check_together(values: dict[str, Any]) -> None:
    segment = values["large_segment_size_mb"]
    for key in ("max_split_size_mb", "max_non_split_rounding_mb"):
        if values.get(key, segment) < segment:
            raise ValueError(f"{key} must be at least large_segment_size_mb, which is {segment // MIB}")
    for key in ("max_split_size_mb", "garbage_collection_threshold"):
        if key in values and values.get("expandable_segments"):
            raise ValueError(f"expandable_segments cannot be combined with {key}; remove one of them")
