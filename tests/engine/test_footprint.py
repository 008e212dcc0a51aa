"""Footprints, compared with plain sets of addresses."""

import copy
import itertools
import random

import pytest

from npurt.engine import Footprint, Span


def random_layout(rng):
    """Return a footprint and its addresses. Strides may be negative or 0, and may make elements overlap."""
    count, itemsize = rng.randint(0, 3), rng.choice([1, 2, 4])
    shape = [rng.choice([0, *[1, 2, 3, 5] * 8]) for _ in range(count)]
    strides = [rng.choice([0, 1, 2, 3, 4, 8, 12, 16, 24, 48, 50, -8]) for _ in range(count)]
    starts = [1000 + rng.randrange(100) for _ in range(rng.choice([1, 1, 2, 5]))]
    offsets = {
        sum(i * s for i, s in zip(index, strides, strict=False)) for index in itertools.product(*map(range, shape))
    }
    addresses = {start + offset + byte for start in starts for offset in offsets for byte in range(itemsize)}
    return Footprint.of(starts, shape, strides, itemsize), addresses


def addresses_in(ranges):
    return {address for start, end in ranges for address in range(start, end)}


@pytest.mark.parametrize("seed", range(4))
def test_overlap_is_exact(seed):
    rng, verdicts = random.Random(seed), set()
    for _ in range(400):
        (first, in_first), (second, in_second) = random_layout(rng), random_layout(rng)
        verdicts.add(first.overlaps(second))
        assert first.overlaps(second) == second.overlaps(first) == bool(in_first & in_second)
        assert addresses_in(first.common(second)) == in_first & in_second
        if in_first:
            assert (first.start, first.end - 1) == (min(in_first), max(in_first))
            cover = first.cover(period := rng.choice([7, 16, 48]))
            assert {address % period for address in in_first} <= addresses_in(cover) <= set(range(period))
            assert all(earlier[1] < later[0] for earlier, later in itertools.pairwise(cover))
    assert verdicts == {True, False}


def test_spans_of_the_same_bytes_have_one_key(device):
    x = device.zeros((6, 4))
    whole = x._span
    broadcast = Span.strided(whole.owner, whole.address, (9, 24), (0, 4), 4)
    windows = Span.strided(whole.owner, whole.address, (22, 3), (4, 4), 4)
    groups = [
        [whole, x.T._span, x.only(range(6))._span, broadcast, windows],
        [x[::2]._span, x.only([4, 0, 2])._span, x[::2].view("uint8").T._span],
        [x[:, :2]._span, x.reshape(12, 2)[::2]._span],
    ]
    assert [len({span.key for span in group}) for group in groups] == [1, 1, 1]
    assert len({group[0].key for group in groups}) == 3
    assert broadcast.end == windows.end == whole.end


def test_a_copied_span_holds_memory_only_through_its_owner(device):
    x = device.zeros((6, 4))
    for span in (x[1:, ::2]._span, x.only([5, 1, 2])._span):
        twin = copy.copy(span)
        slots = [name for kind in type(twin).__mro__[:-1] for name in kind.__slots__]
        assert not any(isinstance(getattr(twin, name), Span) for name in slots)
        assert (twin.key, twin.address) == (span.key, x[1].data_ptr()) and twin.overlaps(span)
