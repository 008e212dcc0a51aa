import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import npurt
from npurt import Communicator, RootInfo
from npurt_cpu.comm._membership import JoinRequest, RootPayload
from npurt_cpu.comm._wire import encode
from support import DEADLINE, PYTHON, assert_names, error_of, run_cleanly, started


def join_and_sum(info, **options):
    with Communicator(info, **{"timeout": DEADLINE, **options}) as comm:
        return comm.all_reduce(comm.device.full(1, comm.rank + 1)).numpy().item()


def in_threads(info, *members):
    def attempt(member):
        try:
            return join_and_sum(info, **member)
        except npurt.NpurtError as error:
            return type(error)(str(error))

    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(attempt, members))


def member(rank, size=2, **options):
    return {"rank": rank, "size": size, "device": rank, **options}


def test_a_root_info_travels_and_serves_once(npurt_runtime):
    info = RootInfo.create()
    assert RootInfo.from_bytes(bytearray(bytes(info))) == pickle.loads(pickle.dumps(info)) == info
    for damaged in (b"", bytes(info)[:-1], bytes(info) + b"\0", bytes(info).replace(b"cpu", b"gpu")):
        with pytest.raises(ValueError, match="not a root info"):
            RootInfo.from_bytes(damaged)
    assert in_threads(info, member(0), member(1)) == [3, 3]
    assert_names(error_of(join_and_sum, info, **member(0)), "used up")


@pytest.mark.parametrize(
    ("second", "text"),
    [
        (member(0, device=1), "same rank"),
        (member(1, device=0), "share device 0"),
        (member(1, size=3), "the size is"),
        (member(1, buffer_size_mb=50), "buffer_size_mb"),
    ],
)
def test_ranks_that_disagree_are_all_refused(npurt_runtime, second, text):
    for error in in_threads(RootInfo.create(), member(0), second):
        assert type(error) is npurt.MismatchError
        assert_names(error, text, "test_joining.py:")


def test_a_join_times_out_naming_the_absent(npurt_runtime):
    (error,) = in_threads(RootInfo.create(), member(1, size=3, timeout=0.1))
    assert type(error) is npurt.CommTimeoutError
    assert_names(error, "rank 0 and rank 2")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (member(2), "from 0 to 1"),
        (member(0, size=0), "size"),
        (member(0, size=257), "256 ranks"),
        (member(0, timeout=0), "timeout"),
        (member(0, buffer_size_mb=0), "buffer_size_mb"),
        (member(0, name="n" * 101), "100 bytes"),
    ],
)
def test_bad_arguments_are_refused_at_once(npurt_runtime, options, text):
    with pytest.raises(ValueError, match=text):
        Communicator(RootInfo.create(), **options)


def test_stray_connections_disturb_nothing(npurt_runtime):
    info = RootInfo.create()
    wrong_token = encode(JoinRequest(b"x" * 32, 0, 2, 0, 9.0, "a device", "a process", "a line"))
    strays = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(5)]
    for stray, data in zip(strays, [None, b"\xc1", b"\xdd\xff\xff\xff\xff", b"x" * 100_000, wrong_token], strict=True):
        stray.connect(RootPayload.parse(info._payload).address)
        if data:
            socket.send_fds(stray, [data], [stray.fileno()] * 2 * (data is wrong_token))
    assert in_threads(info, member(0), member(1)) == [3, 3]
    for stray in strays:
        stray.close()


def test_ranks_on_other_hosts_are_told_about_mpi(npurt_runtime, monkeypatch):
    info = RootInfo.create()
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    assert_names(error_of(join_and_sum, info, **member(1)), "elsewhere", "mpiexec", '".[mpi]"')


def test_threads_and_processes_mix_and_physical_devices_count(npurt_runtime, script):
    program = script("""
        info = npurt.RootInfo.from_bytes(bytes.fromhex(sys.argv[1]))
        try:
            with npurt.Communicator(info, rank=2, size=3, device=0) as comm:
                print(comm.all_reduce(comm.device.full(1, 3)).numpy().item())
        except npurt.MismatchError as error:
            print(error)
    """)
    for visible, expected in (("5", "6.0"), ("1", "share device 1")):
        info = RootInfo.create()
        with started(PYTHON, program, bytes(info).hex(), ASCEND_RT_VISIBLE_DEVICES=visible) as process:
            for result in (*in_threads(info, member(0, size=3), member(1, size=3)), process.stdout.readline()):
                assert_names(result, expected)


def test_many_ranks_fit_in_1024_descriptors_and_leave_none_open(script):
    program = script("""
        import resource
        def usage():
            for thread in threading.enumerate()[1:]:
                if "default" not in thread.name:  # a root info's thread ends a moment after its last welcome
                    thread.join()
            return len(os.listdir("/proc/self/fd")), threading.active_count()
        def rank(comm):
            return comm.all_reduce(comm.device.full(5000, 1)).numpy()[-1]
        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
            print(set(npurt.spawn(rank, 64, mode="thread")) == {64}, set(npurt.spawn(rank, 16)) == {16})
            before = usage()
            npurt.spawn(rank, 64, mode="thread")
            print(before == usage())
    """)
    assert run_cleanly(PYTHON, program, NPURT_CPU_DEVICES=64) == "True True\nTrue\n"
