"""Printing names that come from a trace file."""

from __future__ import annotations

import sys


def printable(text: str, limit: int | None = 60) -> str:
    """Shorten a name, and escape any control characters, which a terminal would act on."""
    return (text if text.isprintable() else repr(text))[:limit]


def encodable(text: str) -> str:
    """Escape the characters that the output's encoding lacks, as it does under an ASCII locale."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def track_name(process: str, stream: str) -> str:
    return f"{printable(process)}: {printable(stream)}"
