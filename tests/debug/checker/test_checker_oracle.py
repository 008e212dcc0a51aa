"""Random stream programs, judged by the checker and by brute force."""

import random

import numpy as np
import pytest

import npurt
from support import error_of

SIZE, STREAMS = 200, 4


@npurt.kernel(writes=["target"])
def mix(target, source, salt):
    target[:] = (target * 3 + source.sum() + salt) % 1009


class Oracle:
    """Keeps, for each stream and the host, the whole set of steps that are known to come before."""

    def __init__(self):
        self.before = [set() for _ in range(STREAMS)]
        self.host = set()
        self.steps = []

    def races(self, known, reads, writes):
        return any(
            number not in known and (writes & (its_reads | its_writes) or reads & its_writes)
            for number, (its_reads, its_writes) in enumerate(self.steps)
        )

    def admits(self, stream, reads, writes):
        if self.races(self.before[stream] | self.host, reads, writes):
            return False
        self.before[stream].add(len(self.steps))
        self.steps.append((reads, writes))
        return True


@pytest.mark.parametrize("seed", range(30))
def test_the_checker_agrees_with_reachability_and_passes_only_serial_results(device, seed):
    rng, oracle, events, verdicts = random.Random(seed), Oracle(), [], set()
    streams = [device.create_stream() for _ in range(STREAMS)]
    serial = [np.arange(SIZE), np.arange(SIZE)]
    arrays = [device.asarray(serial[0]), npurt.pin_memory(serial[1])]
    widest = rng.choice([2, 10, 60])

    def pick():
        which, start = rng.randrange(2), rng.randrange(SIZE)
        part = slice(start, min(start + rng.randint(1, widest), SIZE))
        view = arrays[0][part] if which == 0 else arrays[1].slice(part.start, part.stop)
        return view, serial[which][part], {(which, index) for index in range(part.start, part.stop)}

    for step in range(400):
        action, index = rng.random(), rng.randrange(STREAMS)
        if action < 0.65:
            (target, expected, writes), (source, values, reads) = pick(), pick()
            is_clean = oracle.admits(index, reads, writes)
            assert (error_of(mix, target, source, step, stream=streams[index]) is None) == is_clean
            verdicts.add(is_clean)
            if is_clean:
                mix.__wrapped__(expected, values, step)
        elif action < 0.72:
            element = rng.randrange(SIZE)
            is_clean = not oracle.races(oracle.host, set(), {(1, element)})
            assert (error_of(arrays[1].__setitem__, element, step) is None) == is_clean
            if is_clean:
                serial[1][element] = step
        elif action < 0.84 or not events:
            events.append((streams[index].record(), set(oracle.before[index])))
        elif action < 0.98:
            event, covered = rng.choice(events[-6:])
            streams[index].wait(event)
            oracle.before[index] |= covered
        else:
            event, covered = rng.choice(events)
            event.synchronize()
            oracle.host |= covered
    device.synchronize()
    assert verdicts == {True, False}
    assert arrays[0].numpy().tolist() == serial[0].tolist() and arrays[1][...].tolist() == serial[1].tolist()
