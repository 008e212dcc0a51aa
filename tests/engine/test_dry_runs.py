"""Dry runs of npurt's own API: what is computed, what is skipped, and what the host is told."""

import re

import pytest

import npurt
from npurt import ops
from npurt.testing import fresh_runtime, hold
from support import NPURT, PYTHON, ROOT, assert_names, error_of, here, run

LARGE = 1 << 20
"""A number of float32 elements that is too many to hold data."""


@pytest.fixture(autouse=True)
def _dry(monkeypatch):
    monkeypatch.setenv("NPURT_CPU_DRY", "1")
    with fresh_runtime():
        yield


@pytest.fixture
def device(_dry):
    return npurt.Device(0)


@npurt.kernel(writes=["total"])
def add_sum(total, x):
    total += x.sum().astype(total.dtype)


def missing(device, size=2, dtype="float32"):
    """Return a small array whose values were never computed."""
    return device.empty(size, dtype).copy_from(device.zeros(2 * LARGE, dtype)[:size])


def read_missing(x):
    x._span.runtime.services.dry_warnings.clear()  # the line below is the same for every caller
    with pytest.warns(npurt.DryRunWarning):
        return str(x.numpy().tolist())


def test_work_on_large_arrays_is_skipped_and_the_limit_is_one_mib(device):
    calls = []
    note = npurt.kernel(lambda x: calls.append(x.size))
    for size in (1 << 18, (1 << 18) + 1):
        note(device.zeros(size))
    device.synchronize()
    assert calls == [1 << 18]


def test_a_job_larger_than_the_hosts_memory_takes_little_of_it(script):
    program = script("""
        import re, npurt
        device = npurt.Device(0)
        x = device.full((1 << 16, 1 << 16), 1, "float16")
        npurt.ops.matmul(x, npurt.ops.add(x, x).copy())
        npurt.empty_pinned(x.shape, x.dtype).copy_from(x)
        device.synchronize()
        print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10)  # ru_maxrss is inherited
    """)
    assert int(run(PYTHON, program).stdout) < 1000


def test_small_arrays_stay_real_until_they_depend_on_a_large_one(device):
    count, total = device.zeros(1, "int32"), device.zeros(1)
    add_sum(count, device.full(3, 2, "int32"))
    add_sum(total, device.zeros(LARGE))
    add_sum(total, device.zeros(3))
    assert count.numpy().tolist() == [6]
    assert read_missing(ops.add(total, total)) == "[nan]"
    assert read_missing(ops.cast(total, "int32")) == "[0]"
    ops.fill(total, 4)
    assert total.numpy().tolist() == [4]


def test_only_the_part_that_skipped_work_writes_is_lost(device):
    x = device.asarray([1, 2, 3, 4], "float32")
    x[2:].copy_from(missing(device))
    assert x[:2].numpy().tolist() == [1, 2]
    assert read_missing(x[2:]) == "[nan, nan]"


def test_a_line_that_reads_missing_values_is_warned_once(device):
    x = device.zeros(LARGE)
    with pytest.warns(npurt.DryRunWarning) as caught:
        for _ in range(3):
            x[:2].numpy()
    assert [f"{each.filename}:{each.lineno}" for each in caught] == [here(-1)]


def test_pinned_memory_keeps_what_the_host_wrote_and_warns_of_the_rest(device):
    pinned = npurt.empty_pinned(LARGE)
    pinned[:4] = [1, 2, 3, 4]
    pinned.slice(2, 4).copy_from(missing(device))
    assert device.empty(2).copy_from(pinned.slice(0, 2)).numpy().tolist() == pinned[:2].tolist() == [1, 2]
    with pytest.warns(npurt.DryRunWarning, match="host read gives NaN"):
        assert str(pinned[:4].tolist()) == "[1.0, 2.0, nan, nan]"


def test_a_race_on_a_large_array_is_found(device):
    x, side = device.zeros(LARGE), device.create_stream()
    ops.fill(x, 1)
    assert type(error_of(ops.fill, x, 2, stream=side)) is npurt.RaceError


def test_each_replay_follows_the_values_of_its_inputs(device):
    x, stream = device.full(2, 1), device.default_stream
    with stream.capture() as graph:
        y = ops.add(x, x)
    x.copy_from(missing(device))
    graph.replay()
    assert read_missing(y) == "[nan, nan]"
    x.copy_from([3, 4])
    graph.replay()
    assert y.numpy().tolist() == [6, 8]


@pytest.mark.parametrize("is_held", [False, True])
def test_a_block_is_reused_only_once_the_program_has_waited(device, is_held):
    side = device.create_stream()

    def use_and_drop():
        ops.fill(device.empty(8 * LARGE), 1, stream=side)
        if not is_held:
            side._state.drain()
        return device.memory_stats()["reserved_bytes.all.current"] >> 20

    with hold(side if is_held else device.create_stream()):
        assert [use_and_drop(), use_and_drop()] == [34, 68]
    side.synchronize()
    assert use_and_drop() == 68


def collectives(comm):
    device, results = comm.device, {}
    own = missing(device) if comm.rank else device.full(2, 5)
    results["counts"] = comm.all_gather(device.full(1, comm.rank, "int32")).numpy().tolist()
    results["from the real root"] = comm.broadcast(own.copy(), root=0).numpy().tolist()
    results["with one missing"] = read_missing(comm.all_reduce(own.copy()))
    results["large"] = read_missing(comm.all_reduce(device.zeros(LARGE, "float16"), op="avg")[:1])
    note, payload = device.zeros(2), device.zeros(2)
    with comm.batch() as batch:
        for x in (device.full(2, 7), own):
            batch.send(x, 1 - comm.rank)
        for x in (note, payload):
            batch.recv(x, 1 - comm.rank)
    results["batch"] = note.numpy().tolist(), payload.numpy().tolist() if comm.rank else read_missing(payload)
    with comm.split(0, -comm.rank) as group:
        return results | {"split": group.rank}


def test_communication_moves_what_has_values_and_tells_peers_of_what_has_none():
    same = {"counts": [[0], [1]], "from the real root": [5, 5], "with one missing": "[nan, nan]", "large": "[nan]"}
    assert npurt.spawn(collectives, 2) == [
        same | {"batch": ([7, 7], "[nan, nan]"), "split": 1},
        same | {"batch": ([7, 7], [5, 5]), "split": 0},
    ]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda comm, x: comm.all_reduce(x[comm.rank :]), npurt.MismatchError),
        (lambda comm, x: comm.send(x, 1 - comm.rank), npurt.DeadlockError),
    ],
)
def test_faults_in_large_communication_are_found(call, error):
    def program(comm):
        call(comm, comm.device.zeros(LARGE))
        return type(error_of(comm.device.synchronize))

    assert npurt.spawn(program, 2, mode="thread") == [error] * 2


def test_the_afd_example_computes_as_in_a_real_run():
    assert run(PYTHON, ROOT / "examples/afd_moe.py").stdout.count("equal to the dense result") == 4


@pytest.mark.parametrize("hidden", [256, 1 << 19])
def test_afd_routes_tokens_that_have_no_values(hidden):
    afd, shape = npurt.afd, (1, 1, 4, 1, 2, 2 * hidden, 2 * hidden)

    def program(comm):
        window, device = afd.Window(comm, afd.window_size(comm.rank, *shape)), comm.device
        holder = afd.create_schedule_context_holder(comm.rank, *shape, window.array, None, window.array)
        comm.barrier()
        if not comm.rank:
            batch = afd.ffn_worker_batching(holder, 2, hidden, need_schedule=1)
            origins, ranks = batch[2:6], device.asarray([1], "int32")
            afd.ffn_to_attention(holder, window, batch.y, *origins, batch.actual_token_num, attn_rank_table=ranks)
            return batch.group_list.numpy().tolist()
        x, ids = device.zeros((8 * LARGE // hidden, hidden), "float16")[:4], missing(device, 4, "int32").reshape(4, 1)
        afd.attention_to_ffn(holder, window, x, 0, 0, 0, ids, device.asarray([[[1, 0, 0], [1, 0, 1]]], "int32"), 2)
        y, layer = afd.attention_worker_combine(holder, device.full((4, 1), 1), 0, hidden, need_schedule=1)
        return read_missing(y[0, :1]), layer.numpy().item()

    assert npurt.spawn(program, 2, mode="thread") == [[[0, 2], [1, 2]], ("[nan]", 1)]


def test_the_report_gives_the_peaks_and_the_lines_that_held_them(capsys):
    with fresh_runtime(cpu_memory="1GiB"):
        device = npurt.Device(0)
        weights = [device.empty(25 * LARGE) for _ in range(2)]
        device.empty(75 * LARGE)
        peaks = [device.memory_stats()[f"{kind}_bytes.all.peak"] / 2**20 for kind in ("allocated", "reserved")]
        device.reset_peak_memory_stats()
        del weights
    report = capsys.readouterr().err
    assert_names(report, "device 0: it fits in 1024.00 MiB", "workspaces")
    assert_names(report, f"allocated: {peaks[0]:.2f} MiB", f"reserved:  {peaks[1]:.2f} MiB")
    assert re.findall(r"(\d+)\.\d+ MiB  (.*)", report) == [("300", here(-7)), ("200", here(-8))]


def test_the_report_says_what_did_not_fit(capsys):
    with fresh_runtime(cpu_memory="1GiB"), pytest.raises(npurt.OutOfMemoryError):
        npurt.Device(0).empty(512 * LARGE)
    assert_names(capsys.readouterr().err, "does not fit", f"no room for 2.00 GiB at {here(-1)}", "NPURT_CPU_MEMORY")


def test_one_rank_of_a_large_job_runs_alone(script):
    program = script("""
        import npurt
        comm = npurt.Communicator.from_env()
        full = lambda size=1: comm.device.full(size, 3, "int32")
        ramp = comm.device.asarray(range(comm.size), "int32")
        print(comm.rank, comm.size, comm.device.index)
        print(comm.all_reduce(full()).numpy(), comm.reduce_scatter(ramp).numpy())
        print(comm.all_gather(full()).numpy().sum(), comm.gather(full(), root=comm.rank).numpy().sum())
        print(comm.broadcast(full(), root=comm.rank).numpy(), comm.scatter(ramp, full(), root=comm.rank).numpy())
        comm.barrier(), comm.send(full(), 0), comm.recv(received := full(), 0)
        print(received.numpy(), comm.broadcast(full(), root=0).numpy())
        comm.split(0)
    """)
    result = run(*NPURT, "run", "--dry", "-n", 2000, "--only-rank", 1003, program, status=1)
    assert result.stdout == "1003 2000 3\n[6000] [2006000]\n6000 6000\n[3] [1003]\n[0] [0]\n"
    assert_names(result.stderr, "split needs every rank's color", "device 3 (rank 1003): it fits")
    assert result.stderr.count("DryRunWarning") == 1


@pytest.mark.parametrize(
    ("options", "variables", "part"),
    [
        (["-n", 4, "--only-rank", 1], {"NPURT_CPU_DRY": 0}, "needs --dry"),
        (["--dry", "-n", 4, "--only-rank", 4], {}, "at least 5"),
        (["--dry"], {"NPURT_DRIVER": "acl"}, "driver 'acl' has no dry runs"),
    ],
)
def test_options_that_cannot_work_are_refused(script, options, variables, part):
    assert part in run(*NPURT, "run", *options, script("pass"), status=1, **variables).stderr


def test_columns_are_lost_and_computed_again_one_by_one(device):
    x = device.full((2, 2), 9.0)
    x[:, 0].copy_from(missing(device))
    assert x[:, 1].numpy().tolist() == [9, 9]
    ops.fill(x[:, 0], 1)
    assert x.numpy().tolist() == [[1, 9], [1, 9]]
