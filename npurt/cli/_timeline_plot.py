"""Drawing a recorded or a predicted timeline."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from npurt.cli._plot import axes_for
from npurt.cli._text import printable, track_name
from npurt.debug.trace import Slice, Track

_COLOURS = {False: "#3572a5", True: "#e08e2b"}
_MAX_TRACKS = 100
_RESOLUTION = 2000
"""Into how many parts the axis is divided. Smaller slices are drawn together."""


def plot_beside(trace: str, suffix: str) -> str:
    return os.path.splitext(trace.removesuffix(".gz"))[0] + suffix


def draw_timeline(path: str, tracks: Sequence[Track], caption: str) -> None:
    start = min(entry.start for track in tracks for entry in track.slices)
    span = max(entry.end for track in tracks for entry in track.slices) - start
    tracks = tracks[:_MAX_TRACKS]
    with axes_for(path, 1.1 + 0.4 * len(tracks)) as axes:
        for row, track in enumerate(tracks):
            slices = _merged(track.slices, span / _RESOLUTION)
            bars = [((entry.start - start) / 1000, (entry.end - entry.start) / 1000) for entry in slices]
            colours = [_COLOURS[entry.is_communication] for entry in slices]
            axes.broken_barh(bars, (row - 0.35, 0.7), facecolors=colours, edgecolors=colours, linewidth=0.3)
            for entry, (left, width) in zip(slices, bars, strict=True):
                name = printable(entry.name.removeprefix("kernel "))
                if name and width * 1000 > span * (len(name) + 1) / 105:
                    axes.text(left + width / 2, row, name, ha="center", va="center", color="white", fontsize=8)
        axes.set_yticks(range(len(tracks)), [track_name(track.process, track.stream) for track in tracks])
        axes.invert_yaxis()
        axes.set_xlabel(caption)


def _merged(slices: Iterable[Slice], least: float) -> list[Slice]:
    """Join neighbours of one colour that together last less than `least`, so that a long trace is drawn quickly."""
    merged: list[Slice] = []
    latest: dict[bool, int] = {}
    for entry in slices:
        index = latest.get(entry.is_communication)
        if index is not None and merged[index].start <= entry.start and entry.end - merged[index].start < least:
            merged[index] = merged[index]._replace(name="", end=max(entry.end, merged[index].end))
        else:
            latest[entry.is_communication] = len(merged)
            merged.append(entry)
    return merged
