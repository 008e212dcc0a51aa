"""Sizes that overflow a 32-bit count, on each transport."""

import pytest

from support import mpiexec, run_cleanly


@pytest.mark.parametrize("transport", ["direct", "mpi"])
def test_a_message_over_2_gib_arrives_whole(script, transport):
    program = script("""
        marks = [0, 2**31 - 1, 2**31, 2**31 + 7]
        with npurt.Communicator.from_env() as comm, npurt.debug.suppress():
            x = comm.device.empty(2**31 + 8, "uint8")
            if comm.rank == 0:
                for value, index in enumerate(marks, 1):
                    npurt.ops.fill(x[index], value)
                comm.send(x, 1)
            else:
                comm.recv(x, 0)
                print([x[index].numpy().item() for index in marks])
    """)
    assert run_cleanly(*mpiexec(2), program, NPURT_CPU_TRANSPORT=transport) == "[1, 2, 3, 4]\n"
