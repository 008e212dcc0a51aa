"""`npurt predict`: estimate the timeline that a trace's operations would have on hardware."""

from __future__ import annotations

import argparse
import gc
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from npurt._outputs import OutputKind, check_output
from npurt.cli._options import parsed_by
from npurt.cli._plot import check_plot
from npurt.cli._text import encodable, printable, track_name
from npurt.cli._timeline_plot import draw_timeline, plot_beside
from npurt.debug.predict import Prediction, chip_names, load_profile, parse_duration, parse_rate, predict
from npurt.debug.trace import KIND, write_trace

_FORMAT = "npurt prediction"
_JSON = OutputKind("a prediction's figures", rb'\s*\{\s*"format":\s*"npurt prediction"')
_CAVEAT = "This is an estimate from published peak figures, and has never been checked on hardware."
_MAX_ROWS = 64
_MAX_LINES = 10


def configure(parser: argparse.ArgumentParser) -> None:
    add, rate, duration = parser.add_argument, parsed_by(parse_rate), parsed_by(parse_duration)
    add("file", metavar="TRACE", help="what NPURT_TRACE or `npurt run --trace` wrote")
    add(
        "--chip",
        default="910b2",
        metavar="NAME",
        help=f"{', '.join(chip_names())} or a profile's file (default: 910b2)",
    )
    add("--link-bandwidth", type=rate, metavar="RATE", help="of each device's port, each way, such as 25GB/s")
    add("--link-latency", type=duration, metavar="TIME", help="between any two devices, such as 5us")
    add("--launch-cost", type=duration, metavar="TIME", help="the host's time for each operation, such as 10us")
    add("--json", metavar="FILE", help="write the figures there")
    add("--output", metavar="TRACE", help="write the predicted timeline there, for `npurt trace` and Perfetto")
    add("--plot", nargs="?", const="", metavar="PNG", help="draw it too (default: beside TRACE)")


def execute(options: argparse.Namespace) -> int:
    if options.plot == "":
        options.plot = plot_beside(options.file, "-predicted.png")
    _check_outputs(options)
    profile = load_profile(options.chip).with_stated(options.link_bandwidth, options.link_latency, options.launch_cost)
    gc.disable()  # millions of tasks all live to the end, and scanning them would take as long as the rest
    try:
        prediction = predict(options.file, profile)
    finally:
        gc.enable()
    if options.json:
        with open(options.json, "w", encoding="ascii") as file:
            print(json.dumps(_figures(prediction, profile.name), indent=1), file=file)
    if options.output:
        write_trace(options.output, prediction.tracks, f"Predicted for {profile.name}. {_CAVEAT}")
    if not prediction.tracks:
        print("The trace holds no work.")
        return 0
    if options.plot:
        caption = f"milliseconds, estimated for {printable(profile.name)} (orange: communication)"
        draw_timeline(options.plot, prediction.tracks, caption)
    print(encodable("\n".join(_report(prediction, profile.name))))
    if options.plot:
        print(encodable(f"Drew {options.plot}"))
    return 0


def _check_outputs(options: argparse.Namespace) -> None:
    paths = {"TRACE": options.file, "--json": options.json, "--output": options.output, "--plot": options.plot}
    for (first, one), (second, other) in itertools.combinations(paths.items(), 2):
        if one and other and _is_same_file(one, other):
            raise ValueError(f"{second} {other!r} would overwrite {first}, which is the same file; name another")
    if options.json:
        check_output(options.json, _JSON)
    if options.output:
        check_output(options.output, KIND)
    if options.plot:
        check_plot(options.plot)


def _is_same_file(one: str, other: str) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return os.path.isfile(one) and os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _figures(prediction: Prediction, chip: str) -> dict[str, Any]:
    return {
        "format": _FORMAT,
        "chip": chip,
        "seconds": prediction.seconds,
        "streams": [use._asdict() for use in prediction.streams],
        "devices": [use._asdict() for use in prediction.devices],
        "annotations": prediction.annotations,
        "critical_path": [entry._asdict() for entry in prediction.critical_path],
        "notes": [*prediction.notes, _CAVEAT],
    }


def _report(prediction: Prediction, chip: str) -> Iterator[str]:
    def percent(seconds: float) -> str:
        return f"{100 * seconds / (prediction.seconds or 1):.1f}"

    yield f"Predicted total on {printable(chip)}: {_ms(prediction.seconds)} ms"
    rows = [
        (track_name(device, stream), str(count), _ms(busy), _ms(idle), percent(busy))
        for device, stream, count, busy, idle in prediction.streams
    ]
    yield from _table(("stream", "operations", "busy ms", "idle ms", "busy %"), rows, _MAX_ROWS)
    times = [(printable(device), *map(_ms, seconds)) for device, *seconds in prediction.devices]
    yield from _table(("device", "compute ms", "communication ms", "not hidden ms"), times, _MAX_ROWS)
    spans = [(printable(name), _ms(seconds)) for name, seconds in prediction.annotations.items()]
    yield from _table(("annotation", "first to last ms"), spans, _MAX_LINES)
    path = [
        (_ms(seconds), percent(seconds), str(count), f"{printable(name)} at {printable(source, None)}")
        for source, name, count, seconds in prediction.critical_path
    ]
    yield from _table(("ms", "%", "operations", "critical path"), path, _MAX_LINES, text_column=-1)
    yield from ("", *(printable(note, None) for note in prediction.notes), _CAVEAT)


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.3f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], limit: int, text_column: int = 0) -> Iterator[str]:
    """Yield an empty line and the lines of a table, if it has any rows. All columns but one hold numbers."""
    if rows:
        shown = [header, *rows[:limit]]
        widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
        yield ""
        for row in shown:
            cells = list(map(str.rjust, row, widths))
            cells[text_column] = row[text_column].ljust(widths[text_column])
            yield "  ".join(cells).rstrip()
        if len(rows) > limit:
            yield f"and {len(rows) - limit} more, which --json lists"
