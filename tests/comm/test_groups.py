"""A sub-group's errors name it, and give ranks of the job beside its own."""

import os
import signal

import pytest

import npurt
from support import assert_names, error_of, here, set_timeout


def mismatch(pp):
    pp.all_reduce(pp.device.zeros(1 + pp.rank)).numpy()


def deadlock(pp):
    pp.isend(pp.device.zeros(1), 1 - pp.rank).synchronize()


def abort(pp):
    if pp.rank:
        pp.abort()
    pp.barrier()


def close(pp):
    if pp.rank:
        pp.close()
    pp.barrier()


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        (mismatch, (npurt.MismatchError, npurt.MismatchError)),
        (deadlock, (npurt.DeadlockError, npurt.DeadlockError)),
        (abort, (npurt.PeerError, npurt.AbortedError)),
        (close, (npurt.PeerError, npurt.ClosedError)),
    ],
)
def test_an_error_names_the_group_and_job_ranks(npurt_spawn, fault, kinds):
    def program(world):
        pp = world.split(world.rank % 2, name="pp")
        return error_of(fault, pp) if world.rank % 2 else None

    first, second = npurt_spawn(program, 4)[1::2]
    assert (type(first), type(second)) == kinds
    assert_names(first, "communicator 'pp'", "rank 0 (job rank 1)", "rank 1 (job rank 3)")
    assert_names(second, "communicator 'pp'", "rank 1 (job rank 3)")


def test_a_nested_group_without_a_name_goes_by_its_line(spawn):
    def program(world):
        half = world.split(world.rank // 2 or None, -world.rank)
        if half is None:
            return None
        inner = half.split(0)
        return repr(inner), error_of(mismatch, inner)

    text, error = spawn(program, 4)[3]
    assert_names(text, f"split at {here(-4)}, rank 0 of 2 (job rank 3) on device")
    assert_names(error, f"communicator split at {here(-5)} disagree", "rank 0 (job rank 3)", "rank 1 (job rank 2)")


def test_a_timeout_names_the_late_rank_of_the_job(npurt_spawn):
    def program(world):
        error = None
        pp = world.split(0 if world.rank else None, name="pp")
        if world.rank == 1:
            set_timeout(pp, 0.05)
            error = error_of(pp.barrier)
        world.barrier()
        return error

    error = npurt_spawn(program, 3)[1]
    assert_names(error, "on rank 0 (job rank 1) of communicator 'pp' timed out", "waiting for rank 1 (job rank 2)")


def test_a_killed_rank_is_named_by_its_rank_in_the_job(npurt_spawn, tmp_path):
    def program(world):
        pp = world.split(0, -world.rank, name="pp")
        pp.barrier()
        if world.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        (tmp_path / "error").write_text(str(error_of(pp.barrier)))

    error_of(npurt_spawn, program, 2, mode="process")
    assert_names((tmp_path / "error").read_text(), "rank 1 (job rank 0) of communicator 'pp' died")


def test_a_group_that_cannot_form_is_named(npurt_spawn, monkeypatch):
    from npurt_cpu._driver import CpuDriver

    join = CpuDriver.join

    def join_with_one_missing(driver, root_info, member, label):
        if label.name == "split":
            member = member._replace(size=3, timeout=0.05) if member.rank == 0 else 1 / 0
        return join(driver, root_info, member, label)

    def program(world):
        try:
            return error_of(world.split, 0, -world.rank, name="pp")
        except ZeroDivisionError:
            return None

    monkeypatch.setattr(CpuDriver, "join", join_with_one_missing)
    error = npurt_spawn(program, 2)[1]
    assert type(error) is npurt.CommTimeoutError and "root info" not in str(error)
    assert_names(error, "rank 0 (job rank 1) of communicator 'pp'", "job ranks [1, 0]", "called from", "NPURT_TIMEOUT")


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda pp, x: pp.send(x, 3), "0 to 1, not 3, on {}; for job rank 3, pass 1"),
        (lambda pp, x: pp.reduce(x, root=3), "0 to 1, not 3, on {}; for job rank 3, pass 1"),
        (lambda pp, x: pp.broadcast(x, root=7), "not 7, on {}; its ranks are, in order, job ranks [2, 3]"),
        (lambda pp, x: pp.send(x, 0), "{} is its own peer"),
    ],
)
def test_a_bad_rank_argument_is_explained(npurt_spawn, mistake, text):
    def program(world):
        pp = world.split(world.rank // 2, name="pp")
        if world.rank == 2:
            mistake(pp, world.device.zeros(1))

    with pytest.raises(ValueError, match="communicator 'pp'") as caught:
        npurt_spawn(program, 4)
    assert_names(caught.value, text.format("rank 0 (job rank 2) of communicator 'pp'"))


def test_each_communicator_has_a_stream_name_of_its_own(npurt_spawn):
    def program(world):
        groups = [world.split(0, name=name) for name in ("pp", "pp", None, None)]
        return [comm._state.own_stream().name for comm in (world, *groups)]

    unnamed = f"communicator split at {os.path.basename(here(-3))}"
    assert npurt_spawn(program, 2) == [["communicator", "pp", "pp #2", unnamed, f"{unnamed} #2"]] * 2


def test_observers_get_the_name_and_job_ranks_but_the_driver_no_name(npurt_spawn):
    def program(world):
        state = world.split(0, -world.rank, name="pp")._state
        return state.describe_call().name, state.describe_call().job_ranks, state.member.name

    assert npurt_spawn(program, 2) == [("pp", (1, 0), None)] * 2  # HCCL needs each name to be unique
