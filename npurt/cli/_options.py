"""Argument types that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def whole_number(least: int) -> Callable[[str], int]:
    """Return an argparse type for whole numbers of at least `least`."""

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, not {text!r}")
        return int(text)

    return parse


def parsed_by(parser: Callable[[str], _T]) -> Callable[[str], _T]:
    """Return an argparse type that shows the text of `parser`'s `ValueError`, which argparse would replace."""

    def parse(text: str) -> _T:
        try:
            return parser(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return parse
