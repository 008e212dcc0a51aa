"""The transport over MPI."""

import pytest

import every_operation
from support import (
    assert_names,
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
