"""Predictions against closed forms."""

import itertools

import numpy as np
import pytest

import npurt
from npurt import ops
from npurt.debug.predict import load_profile, predict
from npurt.testing import fresh_runtime
from support import MIB, count_calls, here

MS, US = 1e-3, 1e-6
A2_LINK, A2_MEMORY = 28e9 * 0.7, 1.6 * 2**40 * 0.6


@npurt.kernel(writes=["x"], cost=lambda x, seconds: seconds)
def compute(x, seconds):
    x[...] = 0


def exactly(seconds):
    return pytest.approx(seconds, rel=1e-9, abs=1e-12)


@pytest.fixture
def record(tmp_path):
    """Run a function on a device, or on thread ranks, and return a function that predicts from its trace."""
    numbers = itertools.count()

    def run(program, ranks=None, **settings):
        path = str(tmp_path / f"{next(numbers)}.json")
        with fresh_runtime(trace=path, **settings):
            program(npurt.Device(0)) if ranks is None else npurt.spawn(program, ranks, mode="thread")
        return lambda chip="910b2", bandwidth=None, latency=None, launch=0.0: predict(
            path, load_profile(chip).with_stated(bandwidth, latency, launch)
        )

    return run


def filled(device, nbytes):
    x = device.empty(nbytes // 4)
    compute(x, 0)
    device.synchronize()
    return x


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 1), (4, 8)])
def test_a_pipeline_has_its_bubble(record, stages, micro_batches):
    def stage(comm):
        x = comm.device.empty(4)
        for _ in range(micro_batches):
            if comm.rank > 0:
                comm.recv(x, comm.rank - 1)
            compute(x, MS)
            if comm.rank < stages - 1:
                comm.send(x, comm.rank + 1)

    prediction = record(stage, stages)(bandwidth=1e18, latency=0)
    assert prediction.seconds == exactly((micro_batches + stages - 1) * MS)
    assert [use.idle_seconds for use in prediction.streams] == [exactly((stages - 1) * MS)] * stages


@pytest.mark.parametrize(("overlaps", "total", "exposed"), [(False, 4 * (3 + 2), 4 * 2), (True, 4 * 3 + 2, 2)])
def test_communication_on_its_own_stream_is_hidden(record, overlaps, total, exposed):
    def worker(comm):
        device = comm.device
        network = device.create_stream("network") if overlaps else device.default_stream
        for x in [device.empty(2000 // 4) for _ in range(4)]:
            compute(x, 3 * MS)
            network.wait(device.default_stream)
            comm.all_reduce(x, stream=network)
        device.synchronize()

    prediction = record(worker, 2)(bandwidth=1e6, latency=0)
    assert prediction.seconds == exactly(total * MS)
    assert [use[1:] for use in prediction.devices] == [exactly((12 * MS, 8 * MS, exposed * MS))] * 2


def test_a_matmul_takes_the_larger_of_its_arithmetic_and_its_memory_traffic(record):
    def multiply(rows):
        return lambda device: ops.matmul(device.empty((rows, 4096), "bfloat16"), device.empty((4096, 4096), "bfloat16"))

    large, small = (record(multiply(rows), cpu_dry=True, check=False)().seconds for rows in (4096, 1))
    assert large == exactly(2 * 4096**3 / (354e12 * 0.7) + 5 * US)
    assert small == exactly(2 * (4096 + 2) * 4096 / A2_MEMORY + 5 * US)


def test_stated_flops_count_as_a_matmul_and_a_kernel_without_a_cost_is_named(record):
    def body(x):
        x[:] = 0

    def program(device):
        npurt.kernel(writes=["x"], cost=npurt.Cost(flops=1e12))(body)(device.empty(4, "float16"))

    predict_on = record(program)
    assert predict_on("910b4").seconds == exactly(1 / (280 * 0.7) + 5 * US) and predict_on().notes == []
    assert "without a cost: body" in record(lambda device: npurt.kernel(writes=["x"])(body)(device.empty(4)))().notes[0]


@pytest.mark.parametrize(
    ("seconds", "waits", "total"), [(50, False, 10 * 50), (2, False, 9 * 10 + 2), (50, True, 10 * 50 + 9 * 10)]
)
def test_the_hosts_launches_show_when_kernels_are_short_or_the_host_waits(record, seconds, waits, total):
    def program(device):
        x = device.empty(4)
        for _ in range(10):
            compute(x, seconds * US)
            if waits:
                device.synchronize()

    assert record(program)(launch=10 * US).seconds == exactly(total * US)


def test_a_replay_costs_one_launch_and_its_branches_overlap(record):
    def program(device):
        main, side, x, y = device.create_stream(), device.create_stream(), device.empty(4), device.empty(4)
        with main.capture() as graph:
            compute(x, 1 * US, stream=main)
            side.wait(main)
            compute(x, 2 * US, stream=main)
            compute(y, 20 * US, stream=side)
            main.wait(side)
            compute(x, 4 * US, stream=main)
        for _ in range(3):
            graph.replay()
        main.synchronize()

    predict_with = record(program)
    assert predict_with(launch=10 * US).seconds == exactly(3 * 25 * US)
    assert predict_with(launch=100 * US).seconds == exactly((2 * 100 + 25) * US)


def test_a_wait_counts_through_a_stream_that_runs_nothing(record):
    def program(device):
        first, relay, last = (device.create_stream() for _ in range(3))
        compute(x := device.empty(4), MS, stream=first)
        relay.wait(first)
        last.wait(relay)
        compute(x, MS, stream=last)

    assert record(program)().seconds == exactly(2 * MS)


@pytest.mark.parametrize(
    ("call", "passes"),
    [
        (lambda comm, x: comm.all_reduce(x), 2),
        (lambda comm, x: comm.broadcast(x, root=1), 2),
        (lambda comm, x: comm.all_gather(x[: x.size // 4]), 1),
        (lambda comm, x: comm.reduce_scatter(x), 1),
        (lambda comm, x: comm.all_to_all(x), 1),
    ],
)
def test_a_collective_follows_a_ring_or_uses_the_whole_mesh(record, call, passes):
    predict_with = record(lambda comm: call(comm, filled(comm.device, MIB)), 4)
    assert predict_with(bandwidth=1e9, latency=5 * US).seconds == exactly(passes * 3 * (5 * US + MIB / 4 / 1e9))
    assert predict_with().seconds == exactly(passes * (0.5 * US + MIB / 4 / A2_LINK) + 10 * US)


def test_a_collective_starts_when_its_last_rank_arrives_and_groups_do_not_wait_for_each_other(record):
    def worker(comm):
        with comm.split(comm.rank // 2) as pair:
            compute(x := comm.device.empty(4), comm.rank * MS)
            pair.all_reduce(x)
            compute(x, 5 * MS if comm.rank == 0 else 0)
            comm.device.synchronize()

    assert record(worker, 4)(bandwidth=1e18, latency=0).seconds == exactly(6 * MS)


def test_transfers_share_a_port_but_not_the_links_of_a_mesh(record):
    def worker(comm):
        if comm.rank == 0:
            comm.batch_isend_irecv(recvs=[(comm.device.empty(MIB // 4), peer) for peer in (1, 2)])
        else:
            comm.send(filled(comm.device, MIB), 0)

    predict_with = record(worker, 3)
    assert predict_with(bandwidth=1e9, latency=5 * US).seconds == exactly(2 * MIB / 1e9 + 5 * US)
    assert predict_with().seconds == exactly(MIB / A2_LINK + 10.5 * US)


def test_one_communicators_operations_run_in_call_order_on_any_streams(record):
    def worker(comm):
        for stream in (comm.device.create_stream(), comm.device.create_stream()):
            comm.all_reduce(filled(comm.device, 0), stream=stream)

    assert record(worker, 2)(latency=MS).seconds == exactly(4 * MS)


def test_copies_use_the_hosts_link_a_peers_link_or_the_devices_memory(record):
    def program(device):
        pool = device.empty((64, 1024))
        pool.copy_from(np.zeros(pool.shape, "float32"))
        device.empty(pool.shape).copy_from(pool, rows=[0, 9], src_rows=[3, 1])
        npurt.Device(1).empty(pool.shape).copy_from(pool, stream=device.default_stream)
        pool.numpy()

    durations = [(entry.end - entry.start) * US for entry in record(program)().tracks[0].slices]
    host, peer = 256 * 1024 / 27e9 + 2 * US, 256 * 1024 / A2_LINK + 10.5 * US
    assert durations == exactly([host, 4 * 4096 / A2_MEMORY + 2 * US, peer, host])


def test_the_critical_path_names_the_lines_that_set_the_total(record):
    lines = []

    def program(device):
        side, x, y = device.create_stream(), device.empty(4), device.empty(4)
        with npurt.debug.annotate("step"):
            lines.append(here(1))
            compute(x, 5 * MS, stream=side)
            compute(y, 4 * MS)
            device.default_stream.wait(side)
            lines.append(here(1))
            compute(y, MS)
        device.synchronize()

    prediction = record(program)()
    path = [(entry.source, entry.seconds) for entry in prediction.critical_path]
    assert path == [(lines[0], exactly(5 * MS)), (lines[1], exactly(MS))]
    assert prediction.annotations == {"step": exactly(6 * MS)}


def test_the_work_is_linear_in_the_operations(record):
    def cost(count):
        def worker(comm):
            x, side = filled(comm.device, 16), comm.device.create_stream()
            for _ in range(count):
                compute(x, US)
                side.wait(comm.device.default_stream)
                comm.all_reduce(x, stream=side)
                comm.device.default_stream.wait(side)

        return count_calls(record(worker, 2))

    assert cost(200) < 4.1 * cost(50)
