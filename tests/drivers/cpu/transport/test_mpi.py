"""The transport over MPI."""

import pytest

import every_operation
from support import (
    mpiexec,
    run,
    run_cleanly,
)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_every_operation_equals_numpy_over_mpi(size):
    output = run_cleanly(*mpiexec(size), every_operation.__file__, NPURT_CPU_TRANSPORT="mpi")
    assert output == "12 operations on MpiComm\n" * size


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
