"""The transport between the ranks of one host."""

import socket

import pytest

import every_operation
from joining import in_threads, join_and_sum, member
from npurt import RootInfo
from npurt.driver.support import frame
from npurt_cpu.comm._membership import JoinRequest, RootPayload
from npurt_cpu.comm._wire import encode
from support import MIB, PYTHON, assert_names, error_of, run_cleanly, started


@pytest.mark.npurt(alloc_conf="expandable_segments:True")
def test_the_posix_fallbacks_and_expandable_segments_serve_processes(npurt_spawn, monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    monkeypatch.setenv("_NPURT_CPU_POSIX", "1")
    monkeypatch.setattr("npurt_cpu._system.IS_LINUX", False)
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert len(npurt_spawn(every_operation.check_all, 2, mode="process")) == 2
    assert list(folder.iterdir()) == []


def test_no_shared_memory_space_is_used(npurt_spawn):
    def program(comm):
        x = comm.all_reduce(comm.device.full(64 * MIB, 1))
        is_right = (x.numpy() == 4).all()
        with open("/proc/self/maps") as maps:
            return is_right and "/dev/shm" not in maps.read()

    assert all(npurt_spawn(program, 4, mode="process"))


def test_a_batch_larger_than_a_peers_mailbox(npurt_spawn):
    def program(comm):
        x, out, peer = comm.device.full((2000, 500), comm.rank), comm.device.empty((2000, 500)), 1 - comm.rank
        comm.batch_isend_irecv([(row, peer) for row in x], [(row, peer) for row in out]).wait()
        return set(out.numpy().ravel().tolist())

    assert npurt_spawn(program, 2, mode="process") == [{1}, {0}]


def test_stray_connections_disturb_nothing(npurt_runtime):
    info = RootInfo.create()
    wrong_token = frame(encode(JoinRequest(b"x" * 32, 0, 2, 0, 9.0, "a device", "a process", "a line")))
    requests = [None, b"\x01", frame(b"\xc1"), frame(b"\xdd\xff\xff\xff\xff"), b"x" * 1000, wrong_token]
    strays = [socket.socket(socket.AF_UNIX) for _ in requests]
    for stray, data in zip(strays, requests, strict=True):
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
