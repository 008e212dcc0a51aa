"""The address space that holds a simulated device's memory."""

import mmap
import random
import sys

from npurt_cpu.memory import Memory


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
