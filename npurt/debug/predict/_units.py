"""Reading the rates and the short durations that describe hardware."""

from __future__ import annotations

import math
import re

_NUMBER = r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6, "ns": 1e-9}
_MAX_SECONDS = 1e6


def parse_rate(text: str) -> float:
    """Return a bandwidth in bytes per second. GB is 10^9 bytes and GiB 2^30; Gbit/s, Gb/s and Gbps count bits."""
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])(i)?)?(bits?|bytes?|b)?(/s|ps)?\s*", text, re.IGNORECASE)
    if match is None or not (match[2] or match[4]):
        raise ValueError("expected a rate with its unit, such as 25GB/s, 1.6TiB/s or 200Gbit/s")
    number, prefix, binary, unit, per_second = match.groups("")
    rate = float(number) * (1024.0 if binary else 1000.0) ** " kmgt".index(prefix.lower() or " ")
    if unit == "b" and not prefix.isupper() and per_second != "ps":
        raise ValueError("that could mean bits or bytes; write it as in 25GB/s, or as in 200Gbit/s")
    if not 1 <= rate < math.inf:
        raise ValueError("a rate must be finite, and at least 1 B/s")
    return rate / 8 if unit == "b" or unit.lower().startswith("bit") else rate


def parse_duration(text: str) -> float:
    """Return a time in seconds. Only 0 may go without a unit."""
    match = re.fullmatch(_NUMBER + r"(\w*)\s*", text.casefold())  # that also turns the micro sign into a mu
    if match is None or (match[2] not in _SECONDS and (match[2] or float(match[1]))):
        raise ValueError("expected a time with its unit, such as 5us, 0.2ms or 500ns; or 0")
    seconds = float(match[1]) * _SECONDS.get(match[2], 0.0)
    if seconds > _MAX_SECONDS:
        raise ValueError(f"a latency or a fixed cost can be at most {_MAX_SECONDS:.0f} s")
    return seconds
