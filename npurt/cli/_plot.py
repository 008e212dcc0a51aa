"""Figures for the commands that take `--plot`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from npurt.errors import ConfigError


def require_matplotlib() -> Any:
    """Import and return matplotlib, which is optional, or raise a `ConfigError` that says how to install it."""
    try:
        import matplotlib.figure
    except ImportError as error:
        raise ConfigError('--plot needs matplotlib; run `pip install ".[plot]"` in npurt\'s folder') from error
    return matplotlib


@contextlib.contextmanager
def axes_for(path: str, height: float) -> Iterator[Any]:
    """Yield the axes of a figure that is `height` inches high, and save it to `path` at the end of the block."""
    matplotlib = require_matplotlib()
    with matplotlib.rc_context({"text.parse_math": False}):  # a stream's name may hold dollar signs
        figure = matplotlib.figure.Figure(figsize=(9, height), dpi=110, layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        yield axes
        figure.savefig(path, format=None if path.lower().endswith((".svg", ".pdf")) else "png")
