"""The address space that holds a simulated device's memory."""

import mmap
import random
import sys

import pytest

from npurt_cpu.memory import Memory
from support import PYTHON, assert_names, run, run_cleanly


@pytest.mark.parametrize(("limit", "flag"), [("RLIMIT_AS", "-v"), ("RLIMIT_FSIZE", "-f")])
def test_a_limit_that_refuses_the_arena_is_named(script, limit, flag):
    program = script(f"""
        import resource
        resource.setrlimit(resource.{limit}, (8 << 30, 8 << 30))
        print(npurt.Device(0).zeros(1).numpy())
    """)
    assert_names(run(PYTHON, program, status=1).stderr, "DriverError", f"ulimit {flag}", "NPURT_CPU_MEMORY")
    assert run_cleanly(PYTHON, program, NPURT_CPU_MEMORY="1 gib") == "[0.]\n"


def test_allocation_is_first_fit_and_free_neighbours_merge():
    page, pages = mmap.PAGESIZE, 1000
    memory, choices = Memory(pages * page, pages * page), random.Random(0)
    memory.free(base := memory.allocate(1))
    taken, live = bytearray(pages), {}
    for _ in range(3000):
        if len(live) > choices.randrange(60):
            first = choices.choice(list(live))
            memory.free(base + first * page)
            count = live.pop(first)
            taken[first : first + count] = bytes(count)
        else:
            count = choices.randint(1, 8)
            first = taken.index(bytes(count))
            assert memory.allocate(count * page - choices.randrange(page)) == base + first * page
            taken[first : first + count], live[first] = b"x" * count, count


def test_allocation_past_many_holes_does_not_visit_them():
    def steps_past(holes):
        memory, steps = Memory(1 << 32, 1 << 32), []
        for address in [memory.allocate(1) for _ in range(2 * holes)][::2]:
            memory.free(address)

        def count(*_):  # each call, and each line
            steps.append(None)
            return count

        previous = sys.gettrace()
        sys.settrace(count)
        try:
            memory.free(memory.allocate(2 * mmap.PAGESIZE))
        finally:
            sys.settrace(previous)
        return len(steps)

    assert steps_past(2000) < 1.2 * steps_past(20)
