"""`npurt bench`: measure a communication, with the flags and columns of nccl-tests.

Under a launcher it uses that launcher's ranks; otherwise --ranks or -t says how many to start.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import npurt
from npurt._outputs import OutputKind, check_output
from npurt.bootstrap import find_launch
from npurt.cli._bench_cases import OPERATIONS, ROOTED, Case
from npurt.cli._options import parsed_by, whole_number
from npurt.cli._plot import axes_for, check_plot
from npurt.config import format_size, parse_seconds, parse_size
from npurt.runtime import as_dtype, as_int

Row = dict[str, Any]
_OPS = ("sum", "prod", "min", "max", "avg")
_DTYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16")
_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "bfp16": "bfloat16", "bf16": "bfloat16"}
_AVERAGES = (lambda times: times[0], np.mean, np.min, np.max)
_PLACES = ("out_of_place", "in_place")
_RESULTS = OutputKind("a result of npurt bench", rb'\s*\{\s*"operation":\s*"\w+",\s*"ranks":\s*\d+,\s*"driver":')


def _operation(text: str) -> str:
    """Parse an operation's name, also as nccl-tests spells its programs, such as `alltoall_perf`."""
    for name in OPERATIONS:
        if name.replace("_", "") == text.strip().lower().removesuffix("_perf").replace("_", "").replace("-", ""):
            return name
    raise ValueError(f"expected one of {', '.join(OPERATIONS)}")


def _dtypes(text: str) -> tuple[str, ...]:
    """Parse the value of `-d` into the dtypes to measure."""
    name = text.strip().lower()
    name = _ALIASES.get(name, name.replace("fp", "float"))
    if name not in ("all", "int16", "uint16", *_DTYPES):
        raise ValueError(f"expected all, half, float, double, or one of {', '.join(_DTYPES)}")
    return _DTYPES if name == "all" else (name,)


def configure(parser: argparse.ArgumentParser) -> None:
    add, size = parser.add_argument, parsed_by(parse_size)
    add("operation", type=parsed_by(_operation), metavar="OPERATION", help=", ".join(OPERATIONS))
    add("-b", "--minbytes", type=size, metavar="SIZE", help="the first size (32M)")
    add("-e", "--maxbytes", type=size, metavar="SIZE", help="the last size (32M)")
    add("-i", "--stepbytes", type=size, default=1 << 20, metavar="SIZE", help="what to add between sizes (1M)")
    add("-f", "--stepfactor", type=whole_number(1), default=1, metavar="N", help="or what to multiply them by")
    add("-n", "--iters", type=whole_number(1), default=20, metavar="N", help="timed calls (20)")
    add("-w", "--warmup_iters", type=whole_number(0), default=1, metavar="N", help="calls before those (1)")
    add("-m", "--agg_iters", type=whole_number(1), default=1, metavar="N", help="operations in each call (1)")
    add("-o", "--op", type=str.lower, choices=(*_OPS, "all"), default="sum", help="the reduction (sum)")
    add("-r", "--root", type=whole_number(0), default=0, metavar="RANK", help="the root (0)")
    add("-d", "--datatype", type=parsed_by(_dtypes), default=("float32",), metavar="TYPE", help="or all (float)")
    add("-c", "--check", type=whole_number(0), default=1, metavar="N", help="rounds that check the results (1)")
    add("-a", "--average", type=int, choices=range(4), default=1, help="report rank 0, mean, min or max (1)")
    add("-z", "--blocking", type=int, choices=range(2), default=0, help="wait after every call (0)")
    add("-t", "-g", "--nthreads", "--ngpus", type=whole_number(1), default=1, metavar="N", help="start thread ranks")
    add("--ranks", type=whole_number(1), default=1, metavar="N", help="start process ranks")
    add("-T", "--timeout", type=parsed_by(parse_seconds), metavar="SECONDS", help="for a peer (NPURT_TIMEOUT)")
    add("-J", "--json", metavar="FILE", help="save the rows")
    add("--plot", nargs="?", const="bench.png", metavar="PNG", help="draw the rows (bench.png)")


def execute(options: argparse.Namespace) -> int:
    first, last = options.minbytes, options.maxbytes
    options.minbytes = min(32 << 20, 32 << 20 if last is None else last) if first is None else first
    options.maxbytes = max(32 << 20, options.minbytes) if last is None else last
    if options.minbytes > options.maxbytes or not options.stepbytes:
        raise ValueError(f"-b {options.minbytes} must not be above -e {options.maxbytes}, and -i must be above 0")
    if sum(count > 1 for count in (find_launch().size, options.ranks, options.nthreads)) > 1:
        raise ValueError("the ranks come from a launcher, from --ranks or from -t; use only one of them")
    if options.json:
        check_output(options.json, _RESULTS)
    if options.plot:
        check_plot(options.plot)
    os.environ.setdefault("NPURT_CHECK", "0")
    if options.timeout:
        os.environ["NPURT_TIMEOUT"] = str(options.timeout)
    if options.ranks > 1:
        return npurt.spawn(_run, options.ranks, args=(options,))[0]
    if options.nthreads > 1:
        return npurt.spawn(_run, options.nthreads, args=(options,), mode="thread")[0]
    with npurt.Communicator.from_env() as comm:
        return _run(comm, options)


def _sizes(options: argparse.Namespace) -> Iterator[int]:
    size = options.minbytes
    while size <= options.maxbytes:
        yield size
        size = max(size * options.stepfactor, 1) if options.stepfactor > 1 else size + options.stepbytes


def _run(comm: npurt.Communicator, options: argparse.Namespace) -> int:
    """Run the benchmark on one rank, and return the exit status. Only rank 0 prints and writes files."""

    def say(text: str) -> None:
        if comm.rank == 0:
            print(text, flush=True)

    name = options.operation
    as_int("-r, the root,", options.root, 0, comm.size - 1)
    devices = f"driver {npurt.driver_name()} ({comm.device.name})"
    say(f"# {name} on {comm.size} rank(s), {devices}, NPURT_CHECK={os.environ['NPURT_CHECK']}")
    if comm.size == 1:
        say("# One rank has nobody to talk to: use --ranks N, -t N or a launcher.")
    say(f"#{'':49}{'out-of-place':^34}{'in-place':^34}")
    say(
        f"#{'size':>11}{'count':>13}{'type':>10}{'redop':>8}{'root':>7}"
        + f"{'time':>10}{'algbw':>8}{'busbw':>8}{'#wrong':>8}" * 2
    )
    say(f"#{'(B)':>11}{'(elements)':>13}{'':25}" + f"{'(us)':>10}{'(GB/s)':>8}{'(GB/s)':>8}{'':8}" * 2)
    ops = ["none"] if "reduce" not in name else _OPS if options.op == "all" else [options.op]
    rows = []
    for dtype, op in itertools.product(options.datatype, ops):
        try:
            for size in _sizes(options):
                rows.append(_measure(comm, options, size, dtype, op))
                say(_format(rows[-1]))
        except (TypeError, npurt.UnsupportedError) as error:
            if len(options.datatype) == len(ops) == 1:
                raise ValueError(error) from None
            say(f"# skipped: {error}")
    results = [row[place] for row in rows for place in _PLACES if row[place]]
    wrong = sum(result["wrong"] or 0 for result in results)
    say(f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK' if options.check else '(not checked)'}")
    say(f"# Avg bus bandwidth    : {sum(result['busbw'] for result in results) / max(len(results), 1):.4g}")
    if comm.rank == 0 and options.json:
        with open(options.json, "w") as file:
            json.dump(
                {"operation": name, "ranks": comm.size, "driver": npurt.driver_name(), "rows": rows}, file, indent=1
            )
    if comm.rank == 0 and options.plot:
        _draw(options.plot, f"{name} on {comm.size} rank(s), out of place", rows)
    return int(wrong > 0)


def _measure(comm: npurt.Communicator, options: argparse.Namespace, size: int, dtype: str, op: str) -> Row:
    """Time and check one row of the table, out of place and, if the operation allows it, in place."""
    name, operation, stream = options.operation, OPERATIONS[options.operation], comm.device.default_stream
    part = size // comm.size // 16 * 16 if operation.send_parts or operation.recv_parts else size
    count = part // as_dtype(dtype).itemsize
    case = Case(comm, name, count, as_dtype(dtype), op, options.root)
    row: Row = {
        "size": case.nbytes,
        "count": count,
        "type": dtype,
        "redop": op,
        "root": options.root if name in ROOTED else -1,
    }
    row |= dict.fromkeys(_PLACES)
    for in_place in (False, True) if operation.has_in_place else (False,):
        call = case.call(in_place)
        for repeats in (options.warmup_iters, options.iters):
            comm.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                for _ in range(options.agg_iters):
                    call()
                if options.blocking:
                    stream.synchronize()
            stream.synchronize()
            seconds = (time.perf_counter() - start) / options.iters / options.agg_iters
        wrong = sum(case.count_wrong(in_place) for _ in range(options.check))
        times, wrongs = comm.all_gather(comm.device.asarray([seconds, wrong])).numpy().T
        seconds = float(_AVERAGES[options.average](times))
        algbw = case.nbytes / seconds / 1e9
        row["in_place" if in_place else "out_of_place"] = {
            "time_us": seconds * 1e6,
            "algbw": algbw,
            "busbw": algbw * operation.bus_factor(comm.size),
            "wrong": int(wrongs.sum()) if options.check else None,
        }
    return row


def _format(row: Row) -> str:
    text = "{size:>12}{count:>13}{type:>10}{redop:>8}{root:>7}".format(**row)
    for result in map(row.get, _PLACES):
        if result is None:
            text += f"{'N/A':>10}" + f"{'N/A':>8}" * 3
        else:
            text += " {time_us:>9.1f} {algbw:>7.2f} {busbw:>7.2f} ".format(**result)
            text += f"{'N/A' if result['wrong'] is None else result['wrong']:>7}"
    return text


def _draw(path: str, title: str, rows: list[Row]) -> None:
    with axes_for(path, 4.5) as axes:
        for (dtype, op), group in itertools.groupby(rows, lambda row: (row["type"], row["redop"])):
            points = [(max(row["size"], 1), row["out_of_place"]["busbw"]) for row in group]
            axes.plot(*zip(*points, strict=True), marker="o", label=f"{dtype} {op}".removesuffix(" none"))
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda value, _: format_size(int(value)).replace(".00", ""))
        axes.set(title=title, xlabel="size", ylabel="bus bandwidth (GB/s)")
        axes.legend()
