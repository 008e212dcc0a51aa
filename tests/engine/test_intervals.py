import random
from itertools import pairwise

from npurt.engine import IntervalMap


def test_the_map_agrees_with_a_value_for_each_address_and_keeps_its_runs_whole():
    rng, values, intervals = random.Random(0), [0] * 300, IntervalMap(1000, 1300, 0)
    for _ in range(3000):
        start = rng.randrange(300)
        end, value = min(start + rng.choice([1, 2, 5, 300]), 300), rng.randrange(3)
        values[start:end] = [value] * (end - start)
        intervals.assign(1000 + start, 1000 + end, value)
        low, high = sorted(rng.sample(range(301), 2))
        runs = intervals.runs(1000 + low, 1000 + high)
        assert [value for start, end, value in runs for _ in range(start, end)] == values[low:high]
        assert all(first[2] != second[2] for first, second in pairwise(runs))
