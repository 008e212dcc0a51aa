"""A communication error leads to its cause: call stacks, arrays, a batch's entries, and advice that fits."""

import re
import threading

import numpy as np
import pytest

import npurt
from npurt.debug import annotate
from npurt.driver import CallStack, CommLabel, Group, Operand
from npurt_cpu.comm import MAX_MESSAGE, ExitReason, Header, _calls, decode, encode
from npurt_cpu.comm._deadlock_report import format_report
from npurt_cpu.comm._mismatch import disagreement
from npurt_cpu.comm._wait_graph import Node, describe
from support import assert_names, error_of, here, set_timeout


def total(comm, x):
    return comm.all_reduce(x).numpy()


def test_a_mismatch_gives_each_ranks_stack_annotation_and_arrays(spawn):
    def program(comm):
        x = comm.device.zeros((2, 3))
        for step in range(3):  # by the last, rank 0 sends only its call's number
            with annotate(f"side {comm.rank}"):
                error = error_of(total, comm, x[:1] if comm.rank and step == 2 else x)
        return error

    for error in spawn(program, 2):
        allocated = f"float32 array allocated at {here(-7)}"
        assert_names(error, "[side 0]", "[side 1]", f"x is the (2, 3) {allocated}", f"x is the (1, 3) {allocated}")
        assert str(error).count(f"called from {here(-6)} in program") == 2


@pytest.mark.parametrize(
    ("first", "second", "advice"),
    [
        (lambda c, x: c.all_reduce(x[c.rank :]), None, "Pass the same element count on every rank."),
        (lambda c, x: c.reduce(x, root=c.rank, op=("sum", "avg")[c.rank]), None, "Pass the same op and root on"),
        (lambda c, x: c.all_reduce(x), lambda c, x: c.all_gather(x), "Every rank must make the same collectives"),
        (
            lambda c, x: c.all_reduce(x),
            lambda c, x: c.all_reduce(x.view("int32")),
            "If these calls belong together, pass the same dtype.",
        ),
        (lambda c, x: c.send(x, 1), lambda c, x: c.recv(x[1:], 0), "each pair needs the same element count."),
        (lambda c, x: c.all_reduce(x), lambda c, x: c.recv(x, 0), "a collective cannot overtake a transfer"),
    ],
)
def test_a_mismatchs_advice_fits(npurt_spawn, first, second, advice):
    def program(comm):
        (first, second or first)[comm.rank](comm, comm.device.zeros(4))
        return error_of(comm.device.synchronize)

    for error in npurt_spawn(program, 2):
        assert_names(error, advice)


def test_a_mismatch_in_a_batch_names_the_entry(spawn):
    def program(comm):
        x, y, z = (comm.device.zeros(size) for size in (1, 2 + comm.rank, 1))
        with comm.batch() as batch:
            batch.send(x, comm.rank)
            batch.recv(z, comm.rank)
            if comm.rank == 0:
                batch.send(y, 1)
            else:
                batch.recv(y, 0)
        return error_of(comm.device.synchronize)

    for error in spawn(program, 2):
        assert_names(error, f"send to rank 1 of 2 x float32 at {here(-6)}", f"rank 0 of 3 x float32 at {here(-4)}")
        assert_names(error, "it sends the (2,) float32", "receives into the (3,) float32", f"the batch at {here(-11)}")


def test_a_deadlock_gives_stacks_and_only_the_unfinished_entries(spawn):
    def exchange(comm, x, y):
        with comm.batch() as batch:
            (batch.recv if comm.rank else batch.send)(x, 1 - comm.rank)
            batch.send(y, 1 - comm.rank)

    def program(comm):
        with annotate("forward"):
            exchange(comm, comm.device.zeros(1), comm.device.zeros(5))
        return error_of(comm.device.synchronize)

    for error in spawn(program, 2):
        for peer in (0, 1):
            assert_names(error, f"its send to rank {peer} at {here(-9)} [forward], of the (5,) float32 array")
        assert_names(error, f"called from {here(-6)} in program", "A send waits for its receive")
        assert "(1,)" not in str(error)


def wait_node(text, need, kind, communicator="a"):
    return Node(text, 0, 1, (need,), False, f"key of {kind}", kind, communicator)


@pytest.mark.parametrize(
    ("waits", "advice", "misfit"),
    [
        ([("sends", "a"), ("sends", "a")], "Let one rank receive first", "host"),
        ([("receives", "a"), ("receives", "a")], "Let one send first", "host"),
        ([("sends", "a"), ("sends", "b")], "operations of these communicators in the same order", "batch"),
        ([("collective", "a"), ("host", ""), ("collective", "b")], "collectives of these communicators", "send"),
        ([("receives", "a"), ("host", ""), ("sends", "b")], "make that call before the wait", "batch"),
        ([("collective", "a"), ("sends", "a")], "run in call order", "batch"),
    ],
)
def test_a_deadlocks_advice_fits_its_cycle(waits, advice, misfit):
    nodes = {str(i): wait_node("text", str((i + 1) % len(waits)), *wait) for i, wait in enumerate(waits)}
    nodes["bystander"] = wait_node("text", "0", "collective", "c")
    _, given = describe("bystander", nodes)
    assert advice in given and misfit not in given


def test_a_deadlock_of_many_ranks_is_short_and_keeps_the_odd_one():
    nodes = {str(i): wait_node(f"rank {i}", str((i + 1) % 64), "receives" if i == 50 else "sends") for i in range(64)}
    lines, advice = describe("0", nodes)
    text = format_report(lines, {"key of sends": "\n    common stack", "key of receives": "\n    odd stack"}, advice)
    assert_names(text, "and 60 more ranks in the same call\n    common stack", "rank 50\n    odd stack")
    assert text.count("\n") < 10


def test_a_mismatch_of_many_ranks_groups_equal_stacks():
    log, call = _calls.CallLog(0, 64, Group()), (0, ("a.py:1\n    called from a.py:9 in main", "", ""))
    headers = {rank: Header(f"all_reduce of {1 + (rank == 41)} x int8", call) for rank in range(64)}
    lines = str(disagreement(headers, log)).splitlines()
    assert len(lines) == 6 and lines[1].startswith("  rank 41 called") and "and 48 more called" in lines[3]


@pytest.mark.parametrize("how", ["times out", "loses its peer"])
def test_a_failed_wait_gives_its_stack_and_entries(npurt_spawn, how):
    def pull(comm):
        comm.batch_isend_irecv(recvs=[(comm.device.empty(size), 1) for size in (1, 7)]).synchronize()

    def program(world):
        comm, error = world.split(0), None
        if world.rank == 1:
            comm.send(comm.device.zeros(1), 0)
            comm.device.synchronize() if how == "times out" else comm.close()
        else:
            set_timeout(comm, 1 if how == "times out" else 90)
            error = error_of(pull, comm)
        ended.wait()  # in a collective, rank 1 would complete a deadlock, which could be found first
        return error

    ended = threading.Barrier(2, timeout=90)
    error = npurt_spawn(program, 2)[0]
    assert type(error) is (npurt.CommTimeoutError if how == "times out" else npurt.PeerError)
    assert_names(error, f"called from {here(-7)}", "its recv from rank 1 (job rank 1)", "the (7,) float32 array")
    assert ("only slow, raise NPURT_TIMEOUT" in str(error)) == (how == "times out")


@pytest.mark.parametrize("count", [1, 4])
def test_uneven_numbers_of_micro_batches_are_traced_to_their_lines(spawn, count):
    def program(comm):
        for _ in range(2 + comm.rank):
            total(comm, comm.device.zeros(count))
        total(comm, comm.device.zeros(1))

    error = error_of(spawn, program, 2)
    assert_names(error, f"called from {here(-4)}", f"called from {here(-3)}")
    assert ("from different lines" in str(error)) == (count == 1)


def test_a_deliberate_difference_is_no_error_and_hides_no_later_one(npurt_spawn):
    def program(comm):
        x = comm.device.zeros(1)
        if comm.rank == 0:
            comm.broadcast(x, root=0)
        else:
            comm.broadcast(x, root=0)
        comm.barrier()
        if comm.rank == 0:
            comm.all_reduce(x)
        for _ in range(3):
            comm.all_reduce(x)
            comm.all_reduce(x)
        return error_of(comm.barrier)

    for error in npurt_spawn(program, 2):
        first, latest = str(error).partition("from different lines")[2].split("last in step")
        assert re.findall(r"rank (\d) called (\w+)", first) == [("0", "broadcast"), ("1", "broadcast")]
        assert_names(latest, f"{here(-9)}\n", f"{here(-7)}\n")


def label_of(shape, text="a.py"):
    site = CallStack((text, 1, "f"), [(text, 2, "g")] * 11, text)
    return CommLabel("all_reduce", site, 0, [Operand(name, site, 0, shape, np.dtype("f4"), site) for name in "xy"])


def test_a_stack_is_sent_once_and_what_is_remembered_is_bounded():
    sender, receiver = (_calls.CallLog(rank, 2, Group()) for rank in (0, 1))
    for size in range(3 * _calls._MAX_NUMBERED):
        label = label_of((size,))
        first, second = (encode(sender.refer(label, label.site, label.operands)) for _ in range(2))
        assert receiver.resolve(0, decode(first)) == receiver.resolve(0, decode(second)) == _calls.Call.of(label)
        assert len(second) <= 3
    assert len(sender._numbered) == len(receiver._known[0]) == _calls._MAX_NUMBERED


def test_the_longest_texts_fit_in_a_control_message():
    text = "\udcff" * 100_000
    label = label_of((1,), text)
    call = _calls.CallLog(0, 1, Group()).refer(label, label.site, label.operands)
    assert len(encode(Header("all_to_all", call, bytes(4096), [2**60] * 256, [2**60] * 256))) < MAX_MESSAGE
    reason = ExitReason.of(npurt.MismatchError, f"{text} advice", "")
    assert len(encode(reason)) < MAX_MESSAGE and reason.text.endswith(" advice")
