"""A chip's figures, from one of the files in `chips` or from the user's own."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from npurt.debug.predict._units import parse_duration, parse_rate

_T = TypeVar("_T")
_Parsers = Mapping[str, Callable[[Any], Any]]

_CHIPS = Path(__file__).with_name("chips")
_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Link:
    """One level of the network, such as that within a host. Rates are bytes per second in one direction."""

    bandwidth: float
    latency: float = 0.0
    devices: int | None = None
    """How many consecutive ranks it joins. The last level joins all."""
    mesh: bool = False
    """Whether each pair has a link of its own. Otherwise each device has one port, which all its peers share."""

    def domain_of(self, device: int) -> int:
        """Return a number that is the same for the devices that this level joins."""
        return 0 if self.devices is None else device // self.devices


@dataclass(frozen=True)
class Profile:
    """The modelled hardware. Times are in seconds, and an efficiency is the share of a peak figure that is reached."""

    name: str
    matrix_tflops: Mapping[str, float]
    vector_tflops: Mapping[str, float]
    memory_bandwidth: float
    host_bandwidth: float
    links: tuple[Link, ...]
    source: str = ""
    compute_efficiency: float = 1.0
    memory_efficiency: float = 1.0
    link_efficiency: float = 1.0
    matrix_overhead: float = 0.0
    vector_overhead: float = 0.0
    communication_overhead: float = 0.0
    launch_cost: float = 0.0

    def with_stated(self, bandwidth: float | None, latency: float | None, launch_cost: float | None) -> Profile:
        """Return it with those of the figures that are given, to which no efficiency or fixed cost is added."""
        profile = self if launch_cost is None else replace(self, launch_cost=launch_cost)
        if bandwidth is not None:
            links: tuple[Link, ...] = (Link(bandwidth, self.links[0].latency),)
            profile = replace(profile, links=links, link_efficiency=1.0, communication_overhead=0.0)
        if latency is not None:
            links = tuple(replace(link, latency=latency) for link in profile.links)
            profile = replace(profile, links=links, communication_overhead=0.0)
        return profile


def chip_names() -> list[str]:
    return sorted(path.stem for path in _CHIPS.glob("*.json"))


def load_profile(chip: str) -> Profile:
    """Return the profile of a chip's name or of a JSON file. Raise `ValueError` or `OSError` if it is neither."""
    path = _shipped(chip) or Path(os.path.expanduser(chip))
    if not path.exists():
        raise ValueError(f"--chip {chip!r} is neither a chip ({', '.join(chip_names())}) nor a profile's file")
    try:
        return _build(Profile, _PROFILE, _read(path))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the profile {chip} is not usable: {error}") from None


def _shipped(chip: str) -> Path | None:
    """Return the file of a shipped profile. Its vendor's name may come first, as in "Ascend 910B2"."""
    names = [name for name in chip_names() if re.fullmatch(rf"([a-z]{{4,}}\s*)?{name}", chip.strip().lower())]
    return _CHIPS / f"{names[0]}.json" if names else None


def _read(path: Path) -> dict[str, Any]:
    """Return a file's entries, and those of its base that it leaves out."""
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError("it has more than 1 MiB")
    try:
        entries = {"name": path.name, "source": ""} | _object(json.loads(data))
    except ValueError as error:
        raise ValueError(f'it must be a JSON object, such as {{"base": "910b2", ...}} ({error})') from None
    if "base" not in entries:
        return entries
    name = entries.pop("base")
    if (base := _shipped(str(name))) is None:
        raise ValueError(f"base is {name!r}, but must be one of {', '.join(chip_names())}")
    inherited = _read(base)
    for key, value in entries.items():
        is_table = isinstance(value, dict) and isinstance(inherited.get(key), dict)
        inherited[key] = inherited[key] | value if is_table else value
    return inherited


def _build(kind: type[_T], parsers: _Parsers, entries: dict[str, Any]) -> _T:
    values = {}
    for key, value in entries.items():
        if key not in parsers:
            raise ValueError(f"{key!r:.60} is not one of {', '.join(parsers)}")
        try:
            values[key] = parsers[key](value)
        except ValueError as error:
            raise ValueError(f"{key} is {json.dumps(value):.200}: {error}") from None
    required = [field.name for field in fields(kind) if field.default is MISSING]  # type: ignore[arg-type]
    if missing := [key for key in required if key not in values]:
        advice = '; add them, or take them from a chip with "base": "910b2"' if kind is Profile else ""
        raise ValueError(f"it lacks {', '.join(missing)}{advice}")
    return kind(**values)


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected entries in braces")
    return value


def _number(value: Any, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-9 <= value <= most:
        raise ValueError(f"expected a number above 0 and at most {most:g}")
    return float(value)


def _count(value: Any) -> int:
    if type(value) is not int or value < 2:
        raise ValueError("expected a whole number of at least 2")
    return value


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("expected true or false")
    return value


def _tflops(value: Any) -> dict[str, float]:
    if "float32" not in _object(value):
        raise ValueError("it needs a figure for float32, which also stands for the dtypes that are not listed")
    return {dtype: _number(figure, 1e9) for dtype, figure in value.items()}


def _links(value: Any) -> tuple[Link, ...]:
    if not isinstance(value, list) or not value:
        raise ValueError("expected a list of the network's levels, innermost first")
    *inner, last = (_build(Link, _LINK, _object(entry)) for entry in value)
    size = 1
    for link in inner:
        if link.devices is None or link.devices % size:
            raise ValueError("each level but the last needs `devices`, which is a multiple of that of the one before")
        size = link.devices
    return (*inner, replace(last, devices=None))


def _rate(value: Any) -> float:
    return parse_rate(str(value))


def _duration(value: Any) -> float:
    return parse_duration(str(value))


_LINK: _Parsers = {"bandwidth": _rate, "latency": _duration, "devices": _count, "mesh": _flag}
_PROFILE: _Parsers = {
    **dict.fromkeys(("name", "source"), str),
    **dict.fromkeys(("matrix_tflops", "vector_tflops"), _tflops),
    **dict.fromkeys(("memory_bandwidth", "host_bandwidth"), _rate),
    "links": _links,
    **dict.fromkeys(("compute_efficiency", "memory_efficiency", "link_efficiency"), lambda value: _number(value, 1)),
    **dict.fromkeys(("matrix_overhead", "vector_overhead", "communication_overhead", "launch_cost"), _duration),
}
