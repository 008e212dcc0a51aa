"""The parts that vendors' drivers share."""

import itertools
import threading
from types import SimpleNamespace

from npurt.driver.support import Backlog, CallThread, EventPool, PendingCall, Scratch
from support import DEADLINE


def test_calls_run_in_order_on_one_thread_unless_cancelled():
    thread, gate, ran = CallThread(), threading.Event(), []
    calls = [PendingCall(lambda n=n: (gate.wait(), ran.append((n, threading.get_ident())), 1 / n)) for n in range(3)]
    for call in calls:
        thread.submit(call)
    assert calls[1].cancel() and not calls[0].wait(0) and not thread.stop(0)
    gate.set()
    assert thread.stop(DEADLINE) and not calls[0].cancel()
    assert ran == [(0, ran[0][1]), (2, ran[0][1])] and ran[0][1] != threading.get_ident()
    assert isinstance(calls[0].error, ZeroDivisionError) and calls[2].error is None


def test_a_release_waits_for_the_checkpoint_after_it():
    backlog, released, event = Backlog(), [], SimpleNamespace(is_complete=lambda: False)
    backlog.add(64), backlog.release_later(lambda: released.append("early"))
    assert backlog.needs_checkpoint
    backlog.add_checkpoint(event)
    backlog.add(2), backlog.release_later(lambda: released.append("late"))
    backlog.collect()
    assert (released, backlog.depth, backlog.needs_checkpoint) == ([], 67, False)
    event.is_complete = lambda: True
    backlog.collect()
    assert (released, backlog.depth) == (["early"], 2)
    backlog.release_all()
    assert released == ["early", "late"]


def test_events_are_reused_by_kind_and_spares_are_bounded():
    numbers, destroyed = itertools.count(), []
    pool = EventPool(lambda timing: next(numbers), destroyed.append)
    borrowers = [threading.Event() for _ in range(100)]
    assert [pool.lend(borrower, False) for borrower in borrowers] == list(range(100))
    borrowers[:] = [threading.Event()]
    assert pool.lend(borrowers[0], True) == 100 and pool.lend(borrowers[0], False) < 100 and len(pool) == 65
    pool.close()
    assert sorted(destroyed) == list(range(101))


def test_scratch_that_is_outgrown_is_freed_only_later():
    freed, later = [], []
    scratch = Scratch(lambda purpose, nbytes: nbytes, lambda purpose, address: freed.append(address))
    small, same, large = (scratch.get("input", nbytes, later.append) for nbytes in (1, 2, 1 << 20))
    assert small == same != large and not freed
    later.pop()(), scratch.free_all()
    assert freed == [small, large]
