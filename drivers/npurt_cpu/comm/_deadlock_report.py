"""The text of a `DeadlockError`, which must stay readable however many ranks are stuck."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from npurt_cpu.comm._calls import COLLECTIVE, RECEIVES, SENDS

STREAM, HOST = "stream", "host"
"""The kinds of wait that are not communication."""
JOIN, FLAGS = "join", "flags"
"""The kinds of wait for peers that are outside a communicator's call order."""

Line = tuple[str, str]
"""The text about one or more waits, and the key of their call stack and arrays."""

_MAX_WAITS_OF_A_CALL, _MAX_CALLS = 4, 12


def condense(waits: Sequence[Line]) -> list[Line]:
    """Merge the waits that are in the same call, and cut what is too much to read."""
    calls: dict[str, list[str]] = {}
    for text, key in waits:
        calls.setdefault(key, []).append(text)
    lines = []
    for key, texts in list(calls.items())[:_MAX_CALLS]:
        if len(texts) > _MAX_WAITS_OF_A_CALL:
            shown = _MAX_WAITS_OF_A_CALL - 1
            texts[shown:] = [f"and {len(texts) - shown} more ranks in the same call"]
        lines.append(("\n  ".join(texts), key))
    if len(calls) > _MAX_CALLS:
        lines.append((f"and waits in {len(calls) - _MAX_CALLS} more calls", ""))
    return lines


def advise(kinds: set[str], communicators: int) -> str:
    """Say how to break a cycle, given the kinds of wait in it and how many communicators it runs through."""
    operations = kinds - {STREAM, HOST}
    if JOIN in kinds:
        return (
            "Joining a communicator blocks the host until all its ranks have joined. Let every rank join at the same "
            "point, before the operations that its peers wait in."
        )
    if FLAGS in kinds:
        advice = "An AFD operator waits for flags that its peers' operators set. Queue those, or stop the schedule."
    elif communicators > 1:
        calls = "collectives" if operations == {COLLECTIVE} else "operations"
        advice = f"Queue the {calls} of these communicators in the same order on every rank."
    elif operations == {SENDS}:
        advice = (
            "A send waits for its receive. Let one rank receive first, or put the sends and receives in one batch, "
            "as batch.send and batch.recv."
        )
    elif operations == {RECEIVES}:
        advice = (
            "Each of these ranks receives before it sends. Let one send first, or put the sends and receives in one "
            "batch, as batch.send and batch.recv."
        )
    else:
        advice = (
            "A communicator's operations run in call order. Give each call its match at the same point of the "
            "peer's order, and check the peers that the calls name."
        )
    if HOST in kinds and operations != {COLLECTIVE}:
        advice += " A host that waits has not made the call that its peer needs: make that call before the wait."
    return advice


def format_report(lines: Sequence[Line], details: Mapping[str, str], advice: str) -> str:
    """Write the message. Waits in the same call are followed once by its callers and arrays, from `details`."""
    texts = [text + details.get(key, "") for text, key in lines]
    return "\n  ".join(["deadlock: these wait for each other, and none can go on.", *texts]) + f"\n{advice}"
