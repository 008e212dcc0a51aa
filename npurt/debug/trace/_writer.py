"""Writing a whole timeline at once, such as a predicted one."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence

from npurt._outputs import check_output
from npurt.debug.trace._file import FORMAT, KIND, VERSION
from npurt.debug.trace._reader import Track
from npurt.debug.trace._timeline import COMMUNICATION, WORK


def write_trace(path: str, tracks: Sequence[Track], note: str) -> None:
    """Write tracks whose slices do not overlap, with a `note` on where they come from."""
    check_output(path, KIND)
    count = sum(len(track.slices) + 3 for track in tracks)
    header = {"format": FORMAT, "version": VERSION, "events": count, "note": note}
    with open(path, "w", encoding="ascii") as file:
        file.write(f'{{"otherData": {json.dumps(header)},\n"traceEvents": [')
        file.writelines(f"{',' if index else ''}\n{event}" for index, event in enumerate(_events(tracks)))
        file.write("\n]}\n")


def _events(tracks: Sequence[Track]) -> Iterator[str]:
    pids: dict[str, int] = {}
    quote = functools.cache(json.dumps)
    for tid, track in enumerate(tracks, len(tracks) + 1):
        pid = pids.setdefault(track.process, len(pids) + 1)
        yield json.dumps({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": track.process}})
        yield json.dumps({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}})
        yield json.dumps({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": track.stream}})
        for name, start, end, is_communication, source in track.slices:
            start, end = round(start, 3), round(end, 3)  # so that a slice ends no later than the next one starts
            yield (
                f'{{"ph":"X","name":{quote(name)},"cat":"{COMMUNICATION if is_communication else WORK}","pid":{pid},'
                f'"tid":{tid},"ts":{start},"dur":{end - start:.3f},"args":{{"source":{quote(source)}}}}}'
            )
