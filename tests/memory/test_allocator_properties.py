import contextlib
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import npurt
from memory_checks import assert_statistics_equal_blocks
from npurt.testing import fresh_runtime, hold
from support import DEADLINE, MIB

SIZES = st.sampled_from([1, 480, 481, 70_000, MIB - 32, MIB, 3 * MIB, 9 * MIB, 11 * MIB, 21 * MIB, 45 * MIB])
STREAMS = st.integers(0, 1)


class Machine(RuleBasedStateMachine):
    """Both streams are held until `finish`, so all work queued since is certain to be in flight."""

    def __init__(self, conf):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.stack.enter_context(fresh_runtime(alloc_conf=conf, check=False, cpu_memory="8G"))
        self.device = npurt.Device(0)
        self.streams = [self.device.create_stream() for _ in range(2)]
        self.holds = self.stack.enter_context(contextlib.ExitStack())
        self.live, self.in_flight = [], []
        self.finish(empties=False)

    def teardown(self):
        self.live.clear()
        self.finish(empties=True)
        assert self.device.mem_info() == (8 << 30, 8 << 30)
        for stats in (self.device.memory_stats(), npurt.host_memory_stats()):
            assert not any(value for key, value in stats.items() if key.endswith("current"))
        self.stack.close()

    @rule(nbytes=SIZES, where=st.sampled_from([None, 0, 1, "pinned"]))
    def allocate(self, nbytes, where):
        if where == "pinned":
            x = npurt.empty_pinned(nbytes, "uint8")
        else:
            x = self.device.empty(nbytes, "uint8", stream=None if where is None else self.streams[where])
        for start, end, user in self.in_flight:
            assert user == where or end <= x.data_ptr() or x.data_ptr() + nbytes <= start, "reused too early"
        self.live.append(x)

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 99), stream=STREAMS)
    def use(self, index, stream):
        x = self.live[index % len(self.live)]
        npurt.kernel(lambda x: None)(x, stream=self.streams[stream])
        self.in_flight.append((x.data_ptr(), x.data_ptr() + x.nbytes, stream))

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 99))
    def free(self, index):
        del self.live[index % len(self.live)]

    @rule()
    def poll_the_host_cache(self):
        npurt.host_empty_cache()

    @rule(empties=st.booleans())
    def finish(self, empties):
        self.holds.close()
        self.device.synchronize()
        self.in_flight.clear()
        if empties:
            self.device.empty_cache()
            npurt.host_empty_cache()
        for stream in self.streams:
            self.holds.enter_context(hold(stream))

    @invariant()
    def nothing_overlaps(self):
        ranges = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in self.live)
        assert all(first[1] <= second[0] for first, second in pairwise(ranges))

    @invariant()
    def statistics_equal_the_blocks(self):
        assert_statistics_equal_blocks(self.device, [x for x in self.live if isinstance(x, npurt.Array)])


@pytest.mark.parametrize(
    "conf",
    [
        "",
        "expandable_segments:True,pin_memory_expandable_segments:True",
        "max_split_size_mb:24,roundup_power2_divisions:4,pinned_max_cached_size_mb:8",
        "multi_stream_lazy_reclaim:True,large_segment_size_mb:12,pinned_max_round_threshold_mb:2",
    ],
)
def test_no_overlap_no_early_reuse_and_no_drift(conf):
    run_state_machine_as_test(lambda: Machine(conf), settings=settings(max_examples=25, stateful_step_count=60))


def test_threads_allocate_while_the_collector_frees_cycles(device):
    def churn(seed):
        stream = device.create_stream()
        for step in range(300):
            cycle = [device.full(100 + step, seed, stream=stream), npurt.empty_pinned(step + 1), device.empty(7)]
            cycle.append(cycle)
        return set(cycle[0].numpy(stream=stream))

    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(5, 50, 1000)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(churn, range(8), timeout=DEADLINE)) == [{seed} for seed in range(8)]
    finally:
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)
    gc.collect()
    assert device.memory_stats()["allocation.all.current"] == 0
