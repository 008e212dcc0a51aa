"""`npurt trace`: print each stream's busy time in a timeline, and how much of it overlaps another's."""

from __future__ import annotations

import argparse
from collections import Counter, defaultdict
from collections.abc import Sequence

from npurt.cli._plot import check_plot
from npurt.cli._text import encodable, track_name
from npurt.cli._timeline_plot import draw_timeline, plot_beside
from npurt.debug.trace import Track, read_trace


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="what NPURT_TRACE or `npurt run --trace` wrote")
    parser.add_argument("--plot", nargs="?", const="", metavar="PNG", help="draw it too (default: beside FILE)")


def execute(options: argparse.Namespace) -> int:
    if options.plot == "":
        options.plot = plot_beside(options.file, ".png")
    if options.plot:
        check_plot(options.plot)
    tracks = read_trace(options.file)
    if not tracks:
        print("The trace holds no work.")
        return 0
    start = min(entry.start for track in tracks for entry in track.slices)
    span = max(entry.end for track in tracks for entry in track.slices) - start
    names = [encodable(track_name(track.process, track.stream)) for track in tracks]
    width = max(map(len, names))
    print(f"{'stream':<{width}}  operations   busy ms  busy %  overlap ms  overlap %")
    for name, track, (busy, overlap) in zip(names, tracks, measure(tracks), strict=True):
        print(
            f"{name:<{width}}  {len(track.slices):>10}  {busy / 1000:>8.2f}  {100 * busy / (span or 1):>6.1f}  "
            f"{overlap / 1000:>10.2f}  {100 * overlap / (busy or 1):>9.1f}"
        )
    print(f"The trace spans {span / 1000:.2f} ms. Overlap is busy time shared with another stream of the same device.")
    if options.plot:
        draw_timeline(options.plot, tracks, "milliseconds (orange: communication, with its wait for the peer)")
        print(encodable(f"Drew {options.plot}"))
    return 0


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
