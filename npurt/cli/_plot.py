"""Figures for the commands that take `--plot`."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from npurt._outputs import OutputKind, check_output
from npurt.errors import ConfigError

_JPEG = OutputKind("a JPEG image", rb"\xff\xd8\xff")
_FORMATS = {
    "png": OutputKind("a PNG image", rb"\x89PNG"),
    "jpg": _JPEG,
    "jpeg": _JPEG,
    "svg": OutputKind("an SVG image", rb"\s*(<\?xml[^>]*>\s*)?(<!--.*-->\s*)?<(!DOCTYPE )?svg"),
    "pdf": OutputKind("a PDF file", rb"%PDF"),
}
_CJK_FONTS = ("Noto Sans CJK", "Source Han Sans", "WenQuanYi", "PingFang", "Hiragino Sans", "Arial Unicode")
"""How the names begin of common fonts that have the Chinese, Japanese and Korean characters that matplotlib's lacks."""


def check_plot(path: str) -> None:
    """Raise unless a figure can be drawn and saved at `path`. Commands call it before they do their work."""
    check_output(path, _FORMATS[_format_of(path)])
    _import_matplotlib()


@contextlib.contextmanager
def axes_for(path: str, height: float) -> Iterator[Any]:
    """Yield the axes of a figure that is `height` inches high, and save it to `path` at the end of the block."""
    check_plot(path)
    matplotlib = _import_matplotlib()
    installed = {font.name for font in matplotlib.font_manager.fontManager.ttflist if font.weight == 400}
    style = {
        "font.family": [*matplotlib.rcParams["font.family"], *sorted(n for n in installed if n.startswith(_CJK_FONTS))],
        "text.parse_math": False,  # a stream's name may hold dollar signs
    }
    with matplotlib.rc_context(style), _one_note_for_missing_glyphs():
        figure = matplotlib.figure.Figure(figsize=(9, height), dpi=110, layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        yield axes
        figure.savefig(path, format=_format_of(path))


def _format_of(path: str) -> str:
    suffix = os.path.splitext(path)[1][1:].lower() or "png"
    if suffix not in _FORMATS:
        raise ValueError(f"--plot {path!r} does not name an image; end the name in one of .{', .'.join(_FORMATS)}")
    return suffix


def _import_matplotlib() -> Any:
    """Import and return matplotlib, which is optional, or raise a `ConfigError` that says how to install it."""
    try:
        import matplotlib.figure
        import matplotlib.font_manager
    except ImportError as error:
        raise ConfigError('--plot needs matplotlib; run `pip install ".[plot]"` in npurt\'s folder') from error
    return matplotlib


@contextlib.contextmanager
def _one_note_for_missing_glyphs() -> Iterator[None]:
    """Print one line in place of matplotlib's warning for each character that no font has."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph ")
        yield
    others = [warning for warning in caught if not str(warning.message).startswith("Glyph ")]
    for warning in others:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    if len(others) < len(caught):
        print("npurt: no font has some characters of the names; install one, such as Noto Sans CJK", file=sys.stderr)
