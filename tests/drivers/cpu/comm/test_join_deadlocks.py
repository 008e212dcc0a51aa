"""Cycles of waits that pass through a join."""

import threading
import time

import npurt
from npurt import DeadlockError
from npurt.comm._communicator_state import CommunicatorState
from npurt.driver import Group
from support import assert_names, error_of, here

SLOW = 2.0
"""Longer than detection takes. Slowness is the subject of the tests that sleep."""


def test_joining_while_a_peer_waits_in_a_collective_is_a_deadlock(spawn):
    def program(comm, info):
        if comm.rank == 2:
            return error_of(comm.barrier)
        return error_of(npurt.Communicator, info, rank=comm.rank, size=3, device=comm.device, name="late")

    for error in spawn(program, 3, npurt.RootInfo.create()):
        assert type(error) is DeadlockError
        assert_names(error, "of communicator 'late': the host, in Communicator at", "waits for rank 2 to join")
        assert_names(error, "rank 2: the host, in barrier", "Let every rank join at the same point")


def test_joining_two_communicators_in_opposite_orders_is_a_deadlock(npurt_spawn):
    def program(comm, infos):
        return error_of(npurt.Communicator, infos[comm.rank], rank=comm.rank, size=2, device=comm.device)

    for error in npurt_spawn(program, 2, args=([npurt.RootInfo.create() for _ in range(2)],)):
        assert type(error) is DeadlockError
        assert_names(error, here(-4), "waits for rank 0 to join", "waits for rank 1 to join")


def test_a_group_of_job_ranks_knows_whom_it_waits_for(npurt_spawn):
    """A framework joins like this at a group's first call, when the absent rank has not seen the root info."""

    def program(comm):
        if comm.rank == 0:
            return None
        if comm.rank == 1:
            return error_of(comm.recv(comm.device.empty(1), 2).numpy)
        member, group = comm._state.member._replace(rank=1, size=2), Group("pair", ("train.py", 1, ""), (1, 2))
        return error_of(CommunicatorState, comm._state.device, npurt.RootInfo.create()._payload, member, group)

    for error in npurt_spawn(program, 3, mode="process")[1:]:
        assert type(error) is DeadlockError
        assert_names(error, "waits for rank 0 (job rank 1) to join", "recv at")


def test_a_join_that_waits_for_a_slow_outsider_is_no_deadlock(spawn):
    def program(comm):
        if comm.rank == 0:
            info = npurt.RootInfo.create()
            outsider = threading.Timer(SLOW, lambda: npurt.Communicator(info, rank=1, size=2, device=5).close())
            outsider.start()
            npurt.Communicator(info, rank=0, size=2, device=comm.device).close()
            outsider.join()
        comm.barrier()

    spawn(program, 2)


def test_a_rank_that_has_arrived_is_not_waited_for(npurt_spawn):
    def program(comm, info):
        time.sleep(SLOW if comm.rank == 2 else 0)
        with npurt.Communicator(info, rank=comm.rank, size=3, device=comm.device) as second:
            second.barrier()

    npurt_spawn(program, 3, args=(npurt.RootInfo.create(),))
