"""Joining communicators by hand, from threads."""

from concurrent.futures import ThreadPoolExecutor

import npurt
from npurt import Communicator
from support import DEADLINE


def join_and_sum(info, **options):
    with Communicator(info, **{"timeout": DEADLINE, **options}) as comm:
        return comm.all_reduce(comm.device.full(1, comm.rank + 1)).numpy().item()


def in_threads(info, *members):
    def attempt(member):
        try:
            return join_and_sum(info, **member)
        except npurt.NpurtError as error:
            return type(error)(str(error))

    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(attempt, members))


def member(rank, size=2, **options):
    return {"rank": rank, "size": size, "device": rank, **options}
