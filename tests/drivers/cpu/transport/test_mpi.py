"""The transport over MPI."""

import pytest

import every_operation
from support import (
    ROOT,
    assert_names,
    mpiexec,
    run,
    run_cleanly,
)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_every_operation_equals_numpy_over_mpi(size):
    output = run_cleanly(*mpiexec(size), every_operation.__file__, NPURT_CPU_TRANSPORT="mpi")
    assert output == "14 operations on MpiComm\n" * size


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("comm.all_reduce(comm.device.zeros(8 + comm.rank)).numpy()", "MismatchError"),
        ("comm.recv(comm.device.empty(1), 1 - comm.rank).numpy()", "timed out after 2 s"),
        ("comm.abort() if comm.rank else comm.barrier()", "rank 1 called abort()"),
        ("comm.rank or comm.barrier()", "rank 1 closed"),
    ],
)
def test_a_fault_over_mpi_fails_the_job_and_is_named(script, body, text):
    program = script(f"""
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
        info = MPI.COMM_WORLD.bcast(npurt.RootInfo.create() if MPI.COMM_WORLD.rank == 1 else None, root=1)
        rank = MPI.COMM_WORLD.rank
        with npurt.Communicator(info, rank=rank, size=2, device=rank, timeout=2) as comm:
            {body}
    """)
    result = run(*mpiexec(2), program, status=None, NPURT_CPU_TRANSPORT="mpi")
    assert result.returncode and text in result.stderr


def test_errors_over_mpi_give_groups_stacks_and_arrays(script):
    program = script("""
        def total(comm, count):
            comm.all_reduce(comm.device.zeros(count)).numpy()
        world = npurt.Communicator.from_env()
        group, quick = world.split(0, -world.rank, name="dp"), world.split(0)
        quick._state.handle._endpoint.member = quick._state.member._replace(timeout=0.1)
        for step in (
            lambda: total(group, 1) if world.rank else None,
            lambda: total(group, 1) if not world.rank else None,
            lambda: total(group, 8 + world.rank),
            lambda: world.rank or total(quick, 1),
        ):
            try:
                step()
            except npurt.CommError as error:
                world.rank or print(error)
        world.barrier()
    """)
    assert_names(
        run(*mpiexec(2), program, NPURT_CPU_TRANSPORT="mpi").stdout,
        "ranks of communicator 'dp' disagree",
        "rank 0 (job rank 1) called all_reduce of 9 x float32",
        "x is the (9,) float32 array",
        *(f"called from {program}:{line} " for line in (8, 9, 10, 11)),
        "A deadlock ends this way too",
    )


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("pass", id="exit"),
        pytest.param("comm.close(); MPI.Finalize()", id="close and finalize"),
        pytest.param("MPI.Finalize()", id="finalize while open"),
        pytest.param("comm.abort() if rank else send(1 << 20)", id="abort during a send"),
        pytest.param("error_of(comm.recv(comm.device.empty(1), 0).numpy) if rank else send(2)", id="mismatch"),
        pytest.param("rank and wait_until_rank_0_has_ended()", id="late exit"),
        pytest.param("rank and (wait_until_rank_0_has_ended(), send(1))", id="late send"),
    ],
)
def test_every_message_is_received_before_mpi_ends(script, tmp_path, ending):
    """The ranks count the messages that they send and match, because not every MPI library tells of leftovers."""
    program = script(f"""
        from mpi4py import MPI
        from npurt_cpu.transport.mpi import _mailbox, _rendezvous
        from support import error_of
        sent, matched, rank = [], [], MPI.COMM_WORLD.rank

        class Counting(MPI.Intracomm):
            def Isend(self, *args):
                sent.append(args)
                return super().Isend(*args)
            def Irecv(self, *args):
                matched.append(args)
                return super().Irecv(*args)
            def Improbe(self, *args):
                if (message := super().Improbe(*args)) is not None:
                    matched.append(args)
                return message

        def report():
            with open(f"{tmp_path}/{{rank}}", "w") as file:
                print(len(sent), len(matched), file=file)

        def send(size):
            assert error_of(lambda: comm.isend(comm.device.zeros(size), 1 - rank).synchronize())

        def wait_until_rank_0_has_ended():
            while not os.path.exists("{tmp_path}/0"):
                time.sleep(0.01)

        from npurt_cpu import CpuDriver
        close = CpuDriver.close
        CpuDriver.close = lambda driver: (close(driver), report())
        _rendezvous.MpiMailbox = lambda comm, identity: _mailbox.MpiMailbox(Counting(comm), identity)
        comm = npurt.Communicator.from_env()
        comm.barrier()
        {ending}
    """)
    assert run_cleanly(*mpiexec(2), program, NPURT_CPU_TRANSPORT="mpi", PYTHONPATH=ROOT / "tests") == ""
    (sent_0, matched_0), (sent_1, matched_1) = ((tmp_path / rank).read_text().split() for rank in "01")
    assert (sent_0, sent_1) == (matched_1, matched_0) and int(sent_0) > 0
