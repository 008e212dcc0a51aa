"""One rank of the job that `test_gloo.py` starts. Importing torch is slow, so this one job makes many checks."""

import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import every_operation
import npurt
from npurt_cpu.comm import RootPayload
from support import assert_names, error_of, here, set_timeout

if os.environ.get("GROUP_RANK") == "1":  # another host's clock has another origin
    monotonic = time.monotonic
    time.monotonic = lambda: monotonic() + 5000


def listening_addresses():
    """Return the addresses of this process's listening TCP sockets, as Linux writes them."""
    own = {os.path.realpath(path).rpartition(":")[2].strip("[]") for path in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in own}


def shared_root_info(comm):
    info = bytes(npurt.RootInfo.create() if comm.rank == 0 else b"")
    size = comm.broadcast(comm.device.asarray(len(info)), root=0).numpy().item()
    data = comm.broadcast(comm.device.asarray(list(info.ljust(size)), "uint8"), root=0)
    return npurt.RootInfo.from_bytes(data.numpy().tobytes())


def it_listens_only_on_loopback(comm):
    assert sys.platform != "linux" or listening_addresses() == {"0100007F"}


def a_mismatch_is_named(comm):
    error = error_of(comm.all_reduce(comm.device.zeros(9 if comm.rank == 2 else 8)).numpy)
    assert type(error) is npurt.MismatchError
    assert_names(error, "rank 2 (job rank 2) called all_reduce of 9 x float32", here(-2))


def a_ring_of_sends_is_a_deadlock(comm):
    error = error_of(comm.isend(comm.device.zeros(1 << 20), (comm.rank + 1) % 3).synchronize)
    assert type(error) is npurt.DeadlockError
    assert_names(error, *(f"waits for rank {rank}" for rank in range(3)), here(-2))


def a_cycle_through_three_communicators_and_hosts_is_a_deadlock(comm):
    pairs = [comm.split(None if comm.rank == (first + 2) % 3 else 0) for first in range(3)]
    comm.close()
    error = error_of(pairs[comm.rank].barrier)
    for pair in filter(None, pairs):
        pair.abort()
    assert type(error) is npurt.DeadlockError and str(error).count("the host, in barrier") == 3, error


def a_slow_rank_is_left_alone_and_waiting_burns_no_cpu(comm):
    started = time.process_time()
    time.sleep(2 if comm.rank == 2 else 0)
    assert comm.all_reduce(comm.device.full(1, 1)).numpy() == 3 and time.process_time() - started < 0.5


def a_message_in_flight_is_no_deadlock(comm):
    """Rank 2 hears nothing for two seconds, so it waits for rank 0's offer while rank 0 waits for its receipt."""
    x, mailbox = comm.device.full(1, comm.rank), comm._state.handle._endpoint.mailbox
    if comm.rank == 0:
        link = mailbox._links[2]
        held_until, flush = time.monotonic() + 2, link.flush
        link.flush = lambda: flush() if time.monotonic() > held_until else time.sleep(0.001)
        comm.isend(x, 2).synchronize()
    elif comm.rank == 2:
        assert comm.recv(x, 0).numpy() == 0


def a_timeout_names_the_late_rank(comm):
    side = comm.split(0)
    set_timeout(comm, 0.2)
    if comm.rank == 0:
        error = error_of(comm.recv(comm.device.empty(1), 2).numpy)
        assert type(error) is npurt.CommTimeoutError
        assert_names(error, "after 0.2 s waiting for rank 2")
        side.send(comm.device.zeros(1), 2)
    if comm.rank == 2:
        side.recv(comm.device.empty(1), 0).numpy()
    side.close()


def an_abort_ends_a_collective_that_is_inside_gloo(comm):
    if comm.rank == 2:
        comm._state.handle._start_all_to_all = lambda *_: 1 / 0
    assert_names(error_of(comm.all_reduce(comm.device.zeros(1000)).numpy), "ZeroDivisionError")


def ctrl_c_ends_the_wait_and_not_the_work(comm):
    side, x = comm.split(0), comm.device.full(1, comm.rank)
    if comm.rank == 0:
        work = comm.irecv(x, 2)
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            work.synchronize(5)
        except KeyboardInterrupt:
            side.barrier()
        work.synchronize()
        assert x.numpy() == 2
    else:
        side.barrier()
        if comm.rank == 2:
            comm.send(x, 0)
    side.close()


def it_leaves_torchs_own_groups_alone(comm):
    import torch
    import torch.distributed as dist

    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    with comm.split(0) as second:
        ours, theirs = second.all_reduce(comm.device.full(1, 1)), torch.ones(1)
        dist.all_reduce(theirs)
        assert ours.numpy() == theirs.item() == 3 and dist.get_pg_count() == 1
        dist.destroy_process_group()
        second.barrier()


def check_two_nodes(world):
    """Ranks 0 and 1 are on one node, and rank 2 on another."""
    assert (type(world._state.handle).__name__, world.device.index) == ("GlooComm", world.rank % 2)
    every_operation.CASES[:] = [("float32", 0), ("uint8", 4097), ("bfloat16", 2500)]
    every_operation.check_all(world)
    for check in (
        it_listens_only_on_loopback,
        a_mismatch_is_named,
        a_ring_of_sends_is_a_deadlock,
        a_cycle_through_three_communicators_and_hosts_is_a_deadlock,
        a_slow_rank_is_left_alone_and_waiting_burns_no_cpu,
        a_message_in_flight_is_no_deadlock,
        a_timeout_names_the_late_rank,
        an_abort_ends_a_collective_that_is_inside_gloo,
        ctrl_c_ends_the_wait_and_not_the_work,
        it_leaves_torchs_own_groups_alone,
    ):
        with world.split(0) as comm:
            check(comm)
        world.barrier()


def check_chosen_transport(world):
    """Two ranks on one host, of which the second ends by being killed."""
    info = shared_root_info(world)
    host, _, port = RootPayload.parse(info._payload).address.rpartition(":")
    for data in (b"", b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 4, b"\x01\0\0\0\xc1"):
        with socket.create_connection((host, int(port))) as stray:
            stray.sendall(data)
    second = npurt.Communicator(info, rank=world.rank, size=2, device=world.device)
    second.barrier()
    assert_names(error_of(npurt.Communicator, info, rank=world.rank, size=2, device=world.device), "used up")

    error = error_of(npurt.Communicator, shared_root_info(world), rank=world.rank, size=2, device=0)
    assert_names(error, "share device 0")

    info = shared_root_info(world)
    if world.rank:
        error = error_of(second.barrier)
    else:
        error = error_of(npurt.Communicator, info, rank=0, size=2, device=world.device)
    assert type(error) is npurt.DeadlockError
    assert_names(error, "waits for rank 1 to join", "the host, in barrier")

    world.barrier()
    if world.rank:
        os.kill(os.getpid(), signal.SIGKILL)
    error = error_of(world.isend(world.device.zeros(1 << 22), 1).synchronize)
    assert type(error) is npurt.PeerError
    assert_names(error, "rank 1 died", here(-2))
    second.abort()


if __name__ == "__main__":
    with npurt.Communicator.from_env() as world:
        globals()[sys.argv[1]](world)
    left = [thread.name for thread in threading.enumerate() if thread.name in ("npurt gloo", "npurt mailbox")]
    print(f"rank {world.rank} passed, leaving {left}\n", end="")
