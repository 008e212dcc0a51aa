"""Which of ACL's calls a strided copy becomes, and copies and waits between devices."""

import pytest
from acl_programs import HELPERS, PRELUDE, two_ranks

from support import NPURT, PYTHON, assert_names, run, run_cleanly


@pytest.mark.parametrize(
    ("release", "soc", "expected"),
    [
        (85, "Ascend910B3", ["[1, 0, 0]", "[0, 1, 0]"]),
        (81, "Ascend910B3", ["[0, 0, 256]", "[0, 1, 0]"]),
        (85, "Ascend310P3", ["[1, 0, 256]", "[0, 1, 0]"]),
    ],
)
def test_aligned_rows_take_the_fewest_calls_that_the_release_and_chip_allow(standin, script, release, soc, expected):
    program = script(f"""{PRELUDE}
    values, rows = np.arange(256 * 32).reshape(256, 32), np.random.default_rng(0).permutation(256)
    x, host = npurt.Device(2).asarray(values), npurt.pin_memory(0 * values)
    for copy in (lambda: host.copy_from(x, rows=rows), lambda: x[:, 8:16].copy_from(host.at[:, :8])):
        acl.standin_start_log(), copy()
        calls = acl.standin_end_log().decode().split()
        print([calls.count(f"aclrtMemcpy{{kind}}Async") for kind in ("Batch", "2d", "")])
    saved = values[np.argsort(rows)]
    values[:, 8:16] = saved[:, :8]
    assert (x.numpy() == values).all() and (host[...] == saved).all() and not acl.standin_count(b"aclrtLaunchCallback")
    """)
    assert run_cleanly(PYTHON, program, **standin(release), STANDIN_SOC=soc).splitlines() == expected


def test_views_of_any_size_and_rank_leave_their_gaps_alone(standin, script, tmp_path):
    program = script("""
        device, peer, random = npurt.Device(0), npurt.Device(1), np.random.default_rng(0)
        for shape, view in (
            ((3, 5 << 20), lambda x: x[:, 1:-2]),  # each run is larger than a staging buffer
            ((3,) * 10, lambda x: x[(slice(None, None, 2),) * 10]),  # more axes than a descriptor has
            ((3, 4, 256), lambda x: x[:, 1:3, 64:128]),
        ):
            values, expected = random.integers(1, 99, shape, "uint8"), np.zeros(shape, "uint8")
            view(expected)[...] = view(values)
            x, y, host = device.zeros(shape, "uint8"), peer.zeros(shape, "uint8"), npurt.pin_memory(0 * values)
            view(x).copy_from(view(npurt.pin_memory(values).at)), device.synchronize()
            view(y).copy_from(view(x))
            view(host.at).copy_from(view(y))
            print((y.numpy() == expected).all() and (host[...] == expected).all())
    """)
    assert run_cleanly(PYTHON, program, **standin(85), STANDIN_REPORT=tmp_path / "report") == "True\n" * 3
    assert (tmp_path / "report").read_text() == "0 live, 0 misuses\n"


def test_a_product_takes_transposed_and_sliced_operands(standin, script):
    program = script("""
        values = np.arange(60, dtype="float32").reshape(3, 4, 5)
        x, out = npurt.Device(0).asarray(values), npurt.Device(0).zeros((3, 3, 7))
        npurt.ops.matmul(x[:, 1:, 1:], x[1, :, 1:].T, out=out[:, :, 3:])
        print((out.numpy() == np.pad(values[:, 1:, 1:] @ values[1, :, 1:].T, [(0, 0), (0, 0), (3, 0)])).all())
    """)
    assert run_cleanly(PYTHON, program, **standin(85)) == "True\n"


def test_devices_without_peer_access_conform(standin, tmp_path):
    variables = {"STANDIN_NO_PEERS": 1, "STANDIN_REPORT": tmp_path / "report"}
    output = run_cleanly(*NPURT, "conformance", "-k", "test_peers", **standin(85), **variables)
    assert " passed" in output and "skipped" not in output
    assert set((tmp_path / "report").read_text().splitlines()) == {"0 live, 0 misuses"}


def test_a_wait_for_another_device_ends_with_that_devices_timeout(standin, script):
    program = script(f"""{two_ranks(0.3)}
    comm.all_reduce(x), (waiter := npurt.Device(2).default_stream).wait(device.default_stream)
    attempt(waiter.synchronize)
    """)
    assert run(PYTHON, program, **standin(85)).stdout == "CommTimeoutError\n"


def test_a_wait_for_another_device_raises_that_devices_fault(standin, script):
    program = script(f"""{HELPERS}
    x, waiter = npurt.Device(0).zeros(1), npurt.Device(1).default_stream
    library("opapi_math").standin_fault_next_operator(507035)
    npurt.ops.add(x, 1, out=x), waiter.wait(x.device.default_stream), waiter.synchronize()
    """)
    assert_names(run(PYTHON, program, status=1, **standin(85)).stderr, "VECTOR_CORE_EXCEPTION", "waiter.synchronize()")
