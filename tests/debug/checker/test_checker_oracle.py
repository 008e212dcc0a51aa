"""Random stream programs, judged by the checker and by brute force."""

import random

import numpy as np
import pytest

import npurt
from npurt import ops
from support import close_unseen, error_of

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


@npurt.kernel(writes=["target"])
def mix_rows(target, rows, source, src_rows, salt):
    target[rows] = (target[rows] * 3 + source[src_rows].sum() + salt) % 1009


@pytest.mark.parametrize("seed", range(16))
def test_so_it_does_with_strided_views_lists_of_rows_and_two_devices(device, seed):
    """Rare waits leave many accesses unordered, which is when the checker turns to its indexes."""
    rng, oracle, verdicts, shape = random.Random(seed), Oracle(), set(), (12, 12, 6)
    devices = [device, npurt.Device(1)]
    streams = [devices[index % 2].create_stream() for index in range(STREAMS)]
    names = np.arange(3 * np.prod(shape)).reshape(3, *shape)
    serial = names.copy()
    arrays = [devices[0].asarray(serial[0]), devices[1].asarray(serial[1]), npurt.pin_memory(serial[2])]

    def pick(which, lengths):
        """Return a view with those lengths, its twin in `serial`, and the names of its elements."""
        axes = rng.choice([(0, 1, 2), (0, 1, 2), (1, 0, 2)])
        steps = [
            rng.choice([1, 1, 2]) if 2 * length <= size else 1 for length, size in zip(lengths, shape, strict=False)
        ]
        starts = [
            rng.randint(0, size - (n - 1) * step - 1) for n, size, step in zip(lengths, shape, steps, strict=False)
        ]
        index = tuple(
            slice(start, start + n * step, step) for start, n, step in zip(starts, lengths, steps, strict=False)
        )
        array = arrays[which].permute(axes)
        twins = (each[which].transpose(axes)[index] for each in (serial, names))
        return (array.at if which == 2 else array)[index], *twins

    for step in range(300):
        action, index = rng.random(), rng.randrange(STREAMS)
        lengths = rng.choice([(12, 1, 1), (12, 1, 6), (1, 3, 6), (3, 2, 2), (12, 2, 1)])
        rows, src_rows = (rng.sample(range(lengths[0]), min(lengths[0], 3)) for _ in range(2))
        if action < 0.8:
            is_copy = action < 0.4
            places = [rng.choice([index % 2, 2]), rng.choice([0, 1, 2] if is_copy else [index % 2, 2])]
            if sorted(places) == [1 - index % 2, 2]:
                continue
            (target, expected, written), (source, values, read) = (pick(which, lengths) for which in places)
            if rng.random() < 0.5:
                rows = src_rows = list(range(lengths[0]))
                options, promised = {}, (target, source)
            else:
                options, promised = {"rows": rows, "src_rows": src_rows}, (target.only(rows), source.only(src_rows))
            reads, writes = set(read[src_rows].flat), set(written[rows].flat)
            if reads & writes:
                continue
            if is_copy:
                error = error_of(target.copy_from, source, **options, stream=streams[index])
            else:
                error = error_of(mix_rows, promised[0], rows, promised[1], src_rows, step, stream=streams[index])
            is_clean = oracle.admits(index, reads, writes)
            assert (error is None) == is_clean
            verdicts.add(is_clean)
            if is_clean and is_copy:
                expected[rows] = values[src_rows]
            elif is_clean:
                mix_rows.__wrapped__(expected, rows, values, src_rows, step)
        elif action < 0.9:
            target, expected, written = pick(2, lengths)
            where = rng.choice([rows, ...])
            is_clean = not oracle.races(oracle.host, set(), set(written[where].flat))
            assert (error_of(target.__setitem__, where, step) is None) == is_clean
            if is_clean:
                expected[where] = step
        elif action < 0.99 and seed % 4:
            streams[index].wait(streams[other := rng.randrange(STREAMS)])
            oracle.before[index] |= oracle.before[other]
        elif action >= 0.99:
            streams[index].synchronize()
            oracle.host |= oracle.before[index]
    for each in devices:
        each.synchronize()
    assert verdicts == {True, False}
    assert [arrays[0].numpy().tolist(), arrays[1].numpy().tolist(), arrays[2][...].tolist()] == serial.tolist()


@pytest.mark.parametrize("seed", range(20))
def test_so_it_does_with_allocation_frees_refusals_communication_and_dropped_streams(device, seed):
    """Every array of the model is new, so a block that is reused too early shows as a wrong value."""
    rng, oracle, verdicts = random.Random(seed), Oracle(), set()
    streams = [device.create_stream() for _ in range(STREAMS)]
    live, last_transfer, checked = {}, set(), []
    oracle.before.append(set())  # the communicator's own stream, whose index is STREAMS

    def pick():
        name = rng.choice(list(live))
        start, end = rng.choice([(0, 4), (0, 4), (0, 2), (2, 4), (1, 3)])
        return live[name][0][start:end], live[name][1][start:end], {(name, index) for index in range(start, end)}

    def attempt(index, after, reads, writes, call):
        """Make a call that runs on a stream and after some steps, and compare its verdict with the oracle's."""
        saved, oracle.before[index] = oracle.before[index], oracle.before[index] | after
        is_clean = oracle.admits(index, reads, writes)
        assert (error_of(call) is None) == is_clean
        verdicts.add(is_clean)
        if not is_clean:
            oracle.before[index] = saved
        return is_clean

    def allocate(index, step):
        if rng.random() < 0.3:
            live[step] = device.full(4, step, "int64"), np.full(4, step)
        else:
            live[step] = device.full(4, step, "int64", stream=streams[index]), np.full(4, step)
            assert oracle.admits(index, set(), {(step, element) for element in range(4)})

    def compute(index, step):
        (target, expected, writes), (source, values, reads) = pick(), pick()
        if attempt(index, set(), reads, writes, lambda: mix(target, source, step, stream=streams[index])):
            mix.__wrapped__(expected, values, step)

    def reduce(index, step):
        x, _, touched = pick()
        if attempt(index, last_transfer, touched, touched, lambda: comm.all_reduce(x, stream=streams[index])):
            last_transfer.update(oracle.before[index])

    def exchange(index, step):
        (target, expected, writes), (source, values, reads), works = pick(), pick(), []

        def call():
            works.append(comm.batch_isend_irecv([(source, 0)], [(target, 0)], stream=streams[index]))

        if reads & writes or len(reads) != len(writes):
            with pytest.raises(ValueError):
                call()
        elif attempt(STREAMS, last_transfer | oracle.before[index], reads, writes, call):
            expected[:] = values
            last_transfer.update(oracle.before[STREAMS])
            works[0].wait(streams[waiter := rng.randrange(STREAMS)])
            oracle.before[waiter] |= last_transfer

    def refused(index, step):
        with pytest.raises((ValueError, TypeError)):
            ops.add(pick()[0], rng.choice([0.5, device.empty(9, "int64")]), stream=streams[index])

    def free(index, step):
        x, expected = live.pop(name := rng.choice(list(live)))
        copies = []
        reads = {(name, element) for element in range(4)}
        if attempt(index, set(), reads, set(), lambda: copies.append(ops.add(x, 0, stream=streams[index]))):
            checked.append((copies[0], expected))
        if rng.random() < 0.5:
            x.free()

    def wait(index, step):
        streams[index].wait(streams[source := rng.randrange(STREAMS)])
        oracle.before[index] |= oracle.before[source]

    def replace_stream(index, step):
        old, streams[index] = streams[index], device.create_stream()
        if rng.random() < 0.7:
            streams[index].wait(old)
        else:
            oracle.before[index] = set()
        close_unseen(old)

    def synchronize(index, step):
        streams[index].synchronize()
        oracle.host |= oracle.before[index]

    weights = {allocate: 10, compute: 30, reduce: 5, exchange: 10, refused: 3, free: 10, wait: 25, replace_stream: 8}
    weights[synchronize] = seed % 2
    with npurt.Communicator.from_env() as comm:
        for step in range(400):
            (action,) = rng.choices(list(weights), list(weights.values())) if len(live) > 2 else (allocate,)
            action(rng.randrange(STREAMS), step)
    device.synchronize()
    assert verdicts == {True, False}
    assert all(x.numpy().tolist() == expected.tolist() for x, expected in [*live.values(), *checked])
