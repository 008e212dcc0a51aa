"""The fallbacks for systems other than Linux, in interpreters from which Linux's own calls have been taken."""

import os

import pytest

import every_operation
from support import NPURT, PYTHON, ROOT, assert_names, run, run_cleanly


@pytest.fixture(autouse=True)
def not_linux(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tests/data/not-linux:{ROOT}/tests")
    monkeypatch.setenv("_NPURT_CPU_POSIX", "1")


@pytest.mark.parametrize("mode", ["thread", "process"])
def test_every_operation_works_under_spawn(script, tmp_path, mode):
    program = script(f"""
        import every_operation
        if __name__ == "__main__":
            print(len(npurt.spawn(every_operation.check_all, 3, mode={mode!r})))
    """)
    too_long_for_a_socket = tmp_path / ("x" * 100)
    too_long_for_a_socket.mkdir()
    assert run_cleanly(PYTHON, program, TMPDIR=too_long_for_a_socket) == "3\n"


def test_every_operation_works_under_npurt_run():
    assert run_cleanly(*NPURT, "run", "-n", 2, every_operation.__file__) == "14 operations on DirectComm\n" * 2


def test_a_linux_that_refuses_packet_sockets_gets_the_fallback(script):
    program = script("""
        comm = npurt.Communicator.from_env()
        print(comm.all_reduce(comm.device.full(5000, 1)).numpy()[-1])
    """)
    assert run_cleanly(*NPURT, "run", "-n", 2, program, _NPURT_CPU_POSIX="") == "2.0\n" * 2


def test_messages_from_several_peers_that_overfill_their_sockets_stay_whole(script):
    program = script("""
        comm = npurt.Communicator.from_env()
        peers = [peer for peer in range(comm.size) if peer != comm.rank]
        x = comm.device.asarray(np.arange(50_000).reshape(50, 1000) + comm.rank, "int32")
        outs = {peer: comm.device.empty(x.shape, "int32") for peer in peers}
        sends = [(row, peer) for peer in peers for row in x]
        comm.batch_isend_irecv(sends, [(row, peer) for peer in peers for row in outs[peer]]).wait()
        print(all((out.numpy() - peer == x.numpy() - comm.rank).all() for peer, out in outs.items()))
    """)
    assert run_cleanly(*NPURT, "run", "-n", 3, program) == "True\n" * 3


@pytest.mark.parametrize(
    ("leave", "text"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 1 died"),
        ("raise KeyError('mine')", "rank 1 raised KeyError"),
        ("comm.close()", "rank 1 closed"),
    ],
)
def test_a_peer_that_has_gone_is_named(script, leave, text):
    program = script(f"""
        comm = npurt.Communicator.from_env()
        comm.barrier()
        if comm.rank == 1:
            {leave}
        else:
            comm.barrier()
    """)
    result = run(*NPURT, "run", "-n", 2, program, status=None)
    assert_names(result.stderr, "PeerError: barrier", text)


def test_what_was_read_from_a_peer_that_had_given_up_is_not_trusted(script):
    program = script("""
        from npurt_cpu.transport.local._direct import DirectComm
        comm = npurt.Communicator.from_env()
        x, read = comm.device.zeros(5000), DirectComm._read
        def read_once_the_peer_has_left(self, *args):
            open(sys.argv[1], "w").close()
            while not self._mailbox.poll_exits():
                time.sleep(0.001)
            return read(self, *args)
        if comm.rank == 0:
            work = comm.isend(x, 1)
            open(sys.argv[1]).close()  # a FIFO, so this waits until rank 1 is about to read
            comm.abort()
        else:
            DirectComm._read = read_once_the_peer_has_left
            comm.recv(x, 0).numpy()
    """)
    os.mkfifo(fifo := program.with_name("fifo"))
    result = run(*NPURT, "run", "-n", 2, program, fifo, status=1)
    assert_names(result.stderr, "PeerError: recv", "rank 0 called abort()")


def test_communicators_outgrow_256_descriptors_and_leave_none_open(script):
    program = script("""
        def count_open():
            for thread in threading.enumerate():
                if "root info" in thread.name:
                    thread.join()
            return len(os.listdir("/dev/fd"))
        comm = npurt.Communicator.from_env()
        comm.split(0).close()
        before, groups = count_open(), [comm.split(0) for _ in range(64)]
        during = count_open()
        for group in groups:
            group.close()
        print(during > 256, count_open() == before)
    """)
    assert run_cleanly(*NPURT, "run", "-n", 2, program) == "True True\n" * 2
