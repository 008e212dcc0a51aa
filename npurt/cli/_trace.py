"""`npurt trace`: print each stream's busy time in a timeline, and how much of it overlaps another's."""

from __future__ import annotations

import argparse
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence

from npurt.cli._plot import axes_for, check_plot
from npurt.debug.trace import Track, read_trace

_COLOURS = {False: "#3572a5", True: "#e08e2b"}
_MAX_PLOTTED_TRACKS = 100


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="what NPURT_TRACE or `npurt run --trace` wrote")
    parser.add_argument("--plot", nargs="?", const="", metavar="PNG", help="draw it too (default: beside FILE)")


def execute(options: argparse.Namespace) -> int:
    if options.plot == "":
        options.plot = f"{os.path.splitext(options.file.removesuffix('.gz'))[0]}.png"
    if options.plot:
        check_plot(options.plot)
    tracks = read_trace(options.file)
    if not tracks:
        print("The trace holds no work.")
        return 0
    start = min(entry.start for track in tracks for entry in track.slices)
    span = max(entry.end for track in tracks for entry in track.slices) - start
    names = [f"{_printable(track.process)}: {_printable(track.stream)}" for track in tracks]
    width = max(len(_encodable(name)) for name in names)
    print(f"{'stream':<{width}}  operations   busy ms  busy %  overlap ms  overlap %")
    for name, track, (busy, overlap) in zip(map(_encodable, names), tracks, measure(tracks), strict=True):
        print(
            f"{name:<{width}}  {len(track.slices):>10}  {busy / 1000:>8.2f}  {100 * busy / (span or 1):>6.1f}  "
            f"{overlap / 1000:>10.2f}  {100 * overlap / (busy or 1):>9.1f}"
        )
    print(f"The trace spans {span / 1000:.2f} ms. Overlap is busy time shared with another stream of the same device.")
    if options.plot:
        _draw(options.plot, tracks[:_MAX_PLOTTED_TRACKS], names[:_MAX_PLOTTED_TRACKS], start, span)
        print(_encodable(f"Drew {options.plot}"))
    return 0


def _printable(text: str) -> str:
    """Shorten a name from the trace file, and escape any control characters, which a terminal would act on."""
    return (text if text.isprintable() else repr(text))[:60]


def _encodable(text: str) -> str:
    """Escape the characters that the output's encoding lacks, as it does under an ASCII locale."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def measure(tracks: Sequence[Track]) -> list[tuple[float, float]]:
    """Return each track's busy time, and how much of it another track of the same process was busy too."""
    edges: dict[str, list[tuple[float, int, int]]] = defaultdict(list)
    for index, track in enumerate(tracks):
        for entry in track.slices:
            edges[track.process] += [(entry.start, 1, index), (entry.end, -1, index)]
    busy, overlap = [0.0] * len(tracks), [0.0] * len(tracks)
    for moments in edges.values():
        running: Counter[int] = Counter()
        previous = 0.0
        for moment, change, index in sorted(moments, key=lambda edge: (edge[0], -edge[1])):
            for other in running:
                busy[other] += moment - previous
                if len(running) > 1:
                    overlap[other] += moment - previous
            previous = moment
            running += Counter({index: change})
    return list(zip(busy, overlap, strict=True))


def _draw(path: str, tracks: Sequence[Track], names: Sequence[str], start: float, span: float) -> None:
    with axes_for(path, 1.1 + 0.4 * len(tracks)) as axes:
        for row, track in enumerate(tracks):
            bars = [((entry.start - start) / 1000, (entry.end - entry.start) / 1000) for entry in track.slices]
            colours = [_COLOURS[entry.is_communication] for entry in track.slices]
            axes.broken_barh(bars, (row - 0.35, 0.7), facecolors=colours, edgecolors=colours, linewidth=0.3)
            for entry, (left, width) in zip(track.slices, bars, strict=True):
                name = _printable(entry.name.removeprefix("kernel "))
                if width * 1000 > span * (len(name) + 1) / 105:
                    axes.text(left + width / 2, row, name, ha="center", va="center", color="white", fontsize=8)
        axes.set_yticks(range(len(tracks)), names)
        axes.invert_yaxis()
        axes.set_xlabel("milliseconds (orange: communication, with its wait for the peer)")
