"""The warning for calls that would deadlock on HCCL, which blocks the host at first contact."""

import itertools
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import npurt
from npurt.testing import fresh_runtime, hold
from npurt_cpu._stream import CpuStream
from support import DEADLINE, NPURT, assert_names, here, run

pytestmark = pytest.mark.npurt(cpu_chip="a2")


def post(comm, is_send, peer, size=1):
    """Queue a transfer that depends on no other work."""
    return (comm.isend if is_send else comm.irecv)(comm.device.zeros(size), peer)


def warnings_of(program, size, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        npurt.spawn(program, size, args=args, mode="thread", timeout=DEADLINE)
    return [warning for warning in caught if warning.category is not npurt.CommOrderWarning]


def send_across_a_barrier(world, prepare=lambda world, other: None, size=1):
    other = world.split(0)
    prepare(world, other)
    x = world.device.zeros(size)
    if world.rank == 0:
        work = world.isend(x, 1)
        other.barrier()
    else:
        other.barrier()
        work = world.irecv(x, 0)
    work.synchronize()


SEND, BARRIER, RECEIVE = here(-8), here(-5), here(-4)


@pytest.mark.parametrize("prepare", [lambda world, other: None, lambda world, other: other.barrier()])
def test_a_receive_behind_a_barrier_that_follows_its_send_is_reported(npurt_runtime, prepare):
    (warning,) = warnings_of(send_across_a_barrier, 2, prepare)
    assert f"{warning.filename}:{warning.lineno}" == SEND
    assert_names(warning.message, f"rank 0: isend at {SEND}", f"irecv at {RECEIVE} on rank 1", BARRIER, "in one batch")


def test_a_filter_makes_the_call_raise(spawn):
    def program(world):
        warnings.simplefilter("error")
        send_across_a_barrier(world, lambda world, other: other.barrier())

    with pytest.raises(npurt.PortabilityWarning, match="would deadlock on HCCL"):
        spawn(program, 2)


def test_nothing_is_watched_without_the_setting():
    with fresh_runtime(cpu_chip=None):
        assert warnings_of(send_across_a_barrier, 2) == []
        assert type(npurt.Device(0).create_stream()._state.handle) is CpuStream


def test_a_peer_known_in_either_direction_blocks_no_more(npurt_runtime):
    def connect(world, other):
        post(world, world.rank == 1, 1 - world.rank).synchronize()

    assert warnings_of(send_across_a_barrier, 2, connect) == []


def test_a_peer_known_to_another_communicator_or_to_collectives_still_blocks(npurt_runtime):
    def connect(world, other):
        post(other, world.rank == 0, 1 - world.rank).synchronize()
        world.barrier()

    assert len(warnings_of(send_across_a_barrier, 2, connect)) == 1


def test_an_empty_transfer_does_not_block(npurt_runtime):
    assert warnings_of(send_across_a_barrier, 2, lambda world, other: None, 0) == []


@pytest.mark.parametrize("is_first_collective", [True, False])
def test_a_collective_that_nobody_waits_for_blocks_only_the_first_time(npurt_runtime, is_first_collective):
    def program(world):
        other, stream, x = world.split(0), world.device.create_stream(), world.device.zeros(1)
        if not is_first_collective:
            other.all_reduce(x).numpy()
        world.device.synchronize()
        calls = [lambda: post(world, world.rank == 0, 1 - world.rank), lambda: other.all_reduce(x, stream=stream)]
        for call in calls[:: -1 if world.rank else 1]:
            call()
        world.device.synchronize()

    assert len(warnings_of(program, 2)) == is_first_collective


@pytest.mark.parametrize("waits_for_it", [True, False])
def test_a_wait_counts_for_the_work_before_its_event_and_not_for_what_ran_since(npurt_runtime, waits_for_it):
    def program(world):
        other, (stream, follower) = world.split(0), [world.device.create_stream() for _ in range(2)]
        x = other.all_reduce(world.device.zeros(1, stream=stream), stream=stream)
        work = post(world, True, 1) if world.rank == 0 else None
        before = stream.record()
        other.all_reduce(x, stream=stream)
        after = stream.record()
        while not stream.query():
            pass
        follower.wait(after if waits_for_it else before)
        follower.synchronize()
        (work or post(world, False, 0)).synchronize()

    assert len(warnings_of(program, 2)) == waits_for_it


def test_order_passes_through_a_third_rank_and_known_peers(npurt_runtime):
    def program(world):
        known, rank = world.split(0), world.rank
        for is_connected in (False, True):
            work = post(world, True, 2) if is_connected and rank == 0 else None
            if rank > 0:
                post(known, False, rank - 1).synchronize()
            if rank < 2:
                post(known, True, rank + 1).synchronize()
        if rank != 1:
            (work or post(world, False, 0)).synchronize()

    assert len(warnings_of(program, 3)) == 1


def test_a_join_blocks_too(npurt_runtime):
    def program(world, info):
        work = post(world, True, 1) if world.rank == 0 else None
        with npurt.Communicator(info, rank=world.rank, size=2, device=world.device):
            (work or post(world, False, 0)).synchronize()

    assert len(warnings_of(program, 2, npurt.RootInfo.create())) == 1


def test_a_rank_that_is_only_late_is_not_reported_and_blocks_nobody(npurt_runtime):
    has_returned = threading.Event()

    def program(world):
        assert world.rank == 0 or has_returned.wait(DEADLINE)
        stream = world.device.create_stream()
        x = world.device.zeros(1, stream=stream)
        with hold(stream):
            work = (world.irecv if world.rank else world.isend)(x, 1 - world.rank, stream=stream)
            has_returned.set()
        work.synchronize()

    assert warnings_of(program, 2) == []


def test_a_send_on_a_thread_of_its_own_holds_nothing_up(npurt_runtime):
    def program(world):
        other = world.split(0)
        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(post, world, True, 1) if world.rank == 0 else None
            other.barrier()
            (sending.result() if sending else post(world, False, 0)).synchronize()

    assert warnings_of(program, 2) == []


def test_one_thread_cannot_make_both_sides_of_a_first_contact(npurt_runtime):
    info = npurt.RootInfo.create()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rank: npurt.Communicator(info, rank=rank, size=2, device=rank), range(2))
    with first, second, pytest.warns(npurt.PortabilityWarning, match="thread of its own"):
        post(first, True, 1), post(second, False, 0)


def test_rings_and_one_forward_one_backward_with_batches_are_silent(spawn):
    def program(world):
        warnings.simplefilter("error")
        pipe, rank, size, new = world.split(0), world.rank, world.size, lambda: world.device.zeros(1)
        world.batch_isend_irecv([(new(), (rank + 1) % size)], [(new(), (rank - 1) % size)]).synchronize()
        for step in range(size + 3):
            peers = [peer for peer in (rank - 1, rank + 1) if 0 <= peer < size and step >= min(rank, peer)]
            pipe.batch_isend_irecv([(new(), peer) for peer in peers], [(new(), peer) for peer in peers])
        world.barrier()
        return rank

    assert spawn(program, 3) == [0, 1, 2]


def test_a_cycle_of_processes_is_found_although_no_rank_talks_to_all_of_it(script):
    program = script("""
    world = npurt.Communicator.from_env()
    rank, links = world.rank, [world.split(0) for _ in range(4)]
    links[rank].isend(world.device.zeros(1), (rank + 1) % 4)
    links[rank - 1].irecv(world.device.zeros(1), (rank - 1) % 4)
    world.device.synchronize()
    """)
    printed = run(*NPURT, "run", "-n", 4, program, NPURT_CPU_CHIP="a3").stderr
    assert_names(printed, f"{program}:4: PortabilityWarning", *(f"(job rank {rank})" for rank in range(4)))


def finishes_on_hccl(plans):
    """Run each rank's list of (link, peer) pairs, of which each blocks until the peer has reached the same link."""
    places = [0] * len(plans)
    while ready := [
        rank
        for rank, plan in enumerate(plans)
        for link, peer in plan[places[rank] :][:1]
        if (link, rank) in plans[peer][: places[peer] + 1]
    ]:
        places[ready[0]] += 1
    return places == [len(plan) for plan in plans]


def test_the_verdict_equals_that_of_a_model_that_blocks(npurt_runtime):
    def program(world, plans):
        links = [world.split(0) for _ in range(4)]
        for link, peer in plans[world.rank]:
            post(links[link], world.rank < peer, peer)

    generator, verdicts = random.Random(0), set()
    for _ in range(20):
        plans = [[] for _ in range(4)]
        for link, (low, high) in enumerate(generator.choices(list(itertools.combinations(range(4), 2)), k=4)):
            for rank, peer in ((low, high), (high, low)):
                plans[rank].insert(generator.randint(0, len(plans[rank])), (link, peer))
        verdicts.add(is_silent := not warnings_of(program, 4, plans))
        assert is_silent == finishes_on_hccl(plans), plans
    assert verdicts == {True, False}
