"""Timeouts, aborts, Ctrl-C and faults on the GPU drivers: nothing hangs, and nothing is lost."""

import pytest
from gpu_programs import PRELUDE, two_ranks

from support import NPURT, PYTHON, assert_names, run


@pytest.mark.parametrize("operation", ["comm.all_reduce(x)", "comm.recv(x, 1)"], ids=["running", "connecting"])
def test_an_operation_without_its_peer_times_out_once_and_the_stream_goes_on(run_on_gpu, driver, operation):
    lines = run_on_gpu(
        f"""{two_ranks(0.2)}
    with npurt.testing.hold(device.default_stream):
        {operation}
        comm.all_reduce(x), comm.all_reduce(x)
    try:
        device.synchronize()
    except npurt.CommTimeoutError as error:
        print(repr(error))
    attempt(device.synchronize), attempt(comm.barrier)
    print(npurt.ops.fill(x, 3).numpy())
    """,
        driver,
    )
    assert_names(
        lines[0], operation.removeprefix("comm.").partition("(")[0], "program.py:", "after 0.2 s", "NPURT_DRIVER=cpu"
    )
    assert lines[1:] == ["fine", "CommTimeoutError", "[3. 3. 3. 3.]"]


def test_a_wait_on_another_device_enforces_the_timeout(run_on_gpu):
    lines = run_on_gpu(f"""{two_ranks(0.2)}
    comm.all_reduce(x)
    (other := npurt.Device(2).create_stream()).wait(device.default_stream)
    attempt(other.synchronize)
    """)
    assert lines == ["CommTimeoutError"]


def test_a_link_error_is_a_peer_error(run_on_gpu):
    lines = run_on_gpu(f"""{two_ranks(80)}
    comm.all_reduce(x)
    device.default_stream.native_handle  # which waits for the launch
    os.environ["STANDIN_LINK_DOWN"] = "1"
    try:
        device.synchronize()
    except npurt.PeerError as error:
        print(repr(error))
    """)
    assert_names(lines, "all_reduce at", "remote process exited", "Connection closed by remote peer")


def test_a_join_without_its_peer_ends_by_timeout_or_ctrl_c(run_on_gpu, driver):
    lines = run_on_gpu(
        f"""{PRELUDE}
    attempt(lambda: npurt.Communicator(npurt.RootInfo.create(), rank=0, size=2, device=0, timeout=0.1))
    when(lambda: gpu.standin_count(b"ncclCommInitRankConfig") == 2 and is_in("poll"), ctrl_c)
    attempt(lambda: npurt.Communicator(npurt.RootInfo.create(), rank=0, size=2, device=0))
    attempt(npurt.Communicator.from_env().barrier)
    """,
        driver,
        leaks=True,
    )
    assert lines == ["CommTimeoutError", "KeyboardInterrupt", "fine"]


def test_ctrl_c_ends_the_wait_and_not_the_work(run_on_gpu):
    lines = run_on_gpu(
        f"""{two_ranks(80)}
    comm.all_reduce(x)
    when(lambda: is_in("poll"), ctrl_c)
    attempt(device.synchronize)
    peer.all_reduce(peer.device.full(4, 2.0))
    print(x.numpy())
    """,
        "hip",
    )
    assert lines == ["KeyboardInterrupt", "[2. 2. 2. 2.]"]


@pytest.mark.parametrize("expandable", [False, True])
def test_nothing_that_waits_for_the_device_is_called_behind_a_collective(run_on_gpu, expandable):
    """That is a free, a module's load, or a launch on a full stream. Only this thread could end the wait."""
    lines = run_on_gpu(
        f"""{two_ranks(80)}
    stream, large, pinned = device.create_stream(), device.empty(600 << 20, "uint8"), npurt.empty_pinned(1 << 20)
    comm.all_reduce(x, stream=stream)
    for _ in range(3000):
        npurt.ops.add(x, 1, out=x, stream=stream)
    large.free(), pinned.free(), device.empty_cache(), npurt.host_empty_cache()
    print(device.mem_info()[0] < 500 << 20, npurt.ops.fill(device.empty(30 << 20, "uint8"), 5)[-1:].numpy())
    theirs = peer.device.full(4, 2.0)
    def is_acquiring(frame):
        return frame is not None and (frame.f_code.co_name == "acquire" or is_acquiring(frame.f_back))
    when(lambda: any(map(is_acquiring, sys._current_frames().values())), lambda: peer.all_reduce(theirs))
    print(device.empty(700 << 20, "uint8").size >> 20, x.numpy(stream=stream))
    """,
        NPURT_ALLOC_CONF=f"expandable_segments:{expandable}",
    )
    assert lines == ["True [5]", "700 [3002. 3002. 3002. 3002.]"]


def test_a_blocking_copy_behind_a_collective_ends_with_its_timeout(run_on_gpu):
    source = f"""{two_ranks(0.2)}
    comm.all_reduce(x, stream=(stream := device.create_stream()))
    stream.native_handle  # which waits for the launch
    y = device.asarray([5])
    attempt(stream.synchronize), print(y.numpy())
    """
    assert run_on_gpu(source, STANDIN_ONE_QUEUE=1) == ["CommTimeoutError", "[5]"]


def test_collectives_of_two_communicators_are_launched_in_call_order(run_on_gpu):
    source = f"""{PRELUDE}
    def program(comm):
        device, other = comm.device, comm.split(0)
        first, second, x, y = device.create_stream(), device.create_stream(), device.full(1, 1), device.full(1, 2)
        with npurt.testing.hold(second if comm.rank else first):
            comm.all_reduce(x, stream=first), other.all_reduce(y, stream=second)
            first.native_handle if comm.rank else attempt(second.synchronize, 0.1)
        return x.numpy(stream=first).item(), y.numpy(stream=second).item()
    print(npurt.spawn(program, 2, mode="thread"))
    """
    assert run_on_gpu(source, STANDIN_ONE_QUEUE=1) == ["WaitTimeoutError", "[(2.0, 4.0), (2.0, 4.0)]"]


def test_a_pending_collective_holds_up_neither_another_device_nor_a_close(run_on_gpu):
    lines = run_on_gpu(f"""{two_ranks(80)}
    alone = npurt.Communicator(npurt.RootInfo.create(), rank=0, size=1, device=0)
    comm.all_reduce(x), device.default_stream.native_handle
    alone.close()
    print(gpu.standin_count(b"ncclCommDestroy"))
    for size in (600, 700):
        peer.device.empty(size << 20, "uint8")
    peer.all_reduce(peer.device.full(4, 2.0))
    print(x.numpy())
    """)
    assert lines == ["0", "[2. 2. 2. 2.]"]


def test_a_fault_reaches_every_wait_and_exit_adds_nothing(run_on_gpu, driver):
    source = f"""{PRELUDE}
    x, stream = npurt.Device(0).zeros(4), npurt.Device(0).create_stream()
    with npurt.testing.hold(stream):
        npurt.kernel(lambda: print("ran"))(stream=stream)
        event = stream.record()
        gpu.standin_fault(0)
    attempt(event.synchronize), attempt(x.numpy)
    try:
        stream.synchronize()
    except npurt.DriverError as error:
        print(error)
    """
    *kinds, message = run_on_gpu(source, driver, leaks=True)
    assert kinds == ["DriverError"] * 2
    assert_names(message, "(700)", "cannot be used again in this process")


def test_a_failure_at_any_call_is_raised_unless_no_work_depends_on_it(gpu_standin, script):
    """Only a watchdog's query, or the record of an event that nothing waits for, may fail in silence."""
    program = script(f"""{PRELUDE}
    def program():
        with npurt.testing.fresh_runtime(alloc_conf="expandable_segments:True"):
            device = npurt.Device(1)
            stream, x = device.create_stream(), device.asarray([[1.0, 2.0]], "float32")
            npurt.ops.add(x, 1, out=x)
            with npurt.Communicator(npurt.RootInfo.create(), rank=0, size=1, device=device) as comm:
                comm.all_reduce(x)
                stream.wait(device.default_stream)
                npurt.kernel(writes="y")(lambda y: y.fill(y.sum()))(x, stream=stream)
                assert npurt.ops.matmul(x, x.T, stream=stream).numpy(stream=stream).item() == 50
    for call, error in fail_each_call(gpu, program):
        print(call, "nothing" if error is None else "raised")
    """)
    lines = [line.split() for line in run(PYTHON, program, **gpu_standin("cuda")).stdout.splitlines()]
    assert len({call for call, _ in lines}) > 40
    silent = {call for call, outcome in lines if outcome != "raised"}
    assert silent <= {"cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuEventQuery", "cuEventRecord"}


def test_a_rank_whose_peers_process_dies_ends(gpu_standin, script, tmp_path):
    program = script("""
        comm = npurt.Communicator.from_env()
        if comm.rank:
            os._exit(0)
        comm._state.handle._member = comm._state.handle._member._replace(timeout=0.3)
        comm.all_reduce(comm.device.zeros(1)).numpy()
    """)
    variables = gpu_standin("cuda") | {"STANDIN_SHARED": tmp_path / "arena"}
    assert_names(run(*NPURT, "run", "-n", 2, program, status=1, **variables).stderr, "CommTimeoutError", "program.py:6")
