"""Joining a process group's communicator, which the first call that needs it does."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from functools import partial

import torch.distributed as dist

from npurt.bootstrap import find_launch
from npurt.comm import Communicator, RootInfo, create_root_info, join_group
from npurt.driver import Group, Label, Membership, format_callers
from npurt.engine import call_site
from npurt.errors import CommError, ConfigError, DeadlockError, NpurtError, PeerError
from npurt.pytorch.distributed._job_status import JobStatus, Verdict, Wait, is_only_thread

_CHECK_INTERVAL_SECONDS = 0.25
_GRACE_SECONDS = 1.0
"""How long a hopeless join goes on, so that all its ranks read the verdict before the one with the store ends."""
_NO_STORE = Verdict(False, "the process that kept torch's store, which is usually job rank 0, has ended")


def join(call: str, status: JobStatus, key: str, member: Membership, group: Group) -> Communicator:
    """Block until the group's ranks have all come here with the same `key`, or it is clear that they never will."""
    label, job_ranks = Label(call, call_site()), group.job_ranks or range(member.size)
    text = f"{label}, the first call on process group {group.name!r},"
    wait = Wait(key, list(job_ranks), text, format_callers(label.site), is_only_thread())
    try:
        root_info, creator = _share_root_info(status, key, member)
    except dist.DistNetworkError as error:
        raise _explain(_NO_STORE, status, wait) from error
    attempt = partial(join_group, call, root_info, member._replace(creator=creator), group)
    watchdog = _Watchdog(status, wait, attempt)
    with status.waiting(wait):
        try:
            watchdog.start()
            return attempt()
        except CommError:
            if watchdog.verdict is None:
                raise
            raise _explain(watchdog.verdict, status, wait) from None
        finally:
            watchdog.stop()


def _share_root_info(status: JobStatus, key: str, member: Membership) -> tuple[RootInfo, int]:
    """Return the root info and the rank that made it. That is the first to come, so that none waits in the store."""
    store = status.store
    generation, place = divmod(store.add(key, 1) - 1, member.size)  # a key comes round again in a later job
    if place == 0:
        root_info = create_root_info(member.device, spans_hosts=member.size > 1 and _spans_hosts())
        store.set(f"{key}/{generation}", b"%d %b" % (member.rank, bytes(root_info)))
    creator, _, data = store.get(f"{key}/{generation}").partition(b" ")
    return RootInfo.from_bytes(data), int(creator)


def _spans_hosts() -> bool:
    try:
        return find_launch().spans_hosts
    except ConfigError:  # torch takes the rank and the size as arguments too, so the variables may be incomplete
        return False


def _explain(verdict: Verdict, status: JobStatus, wait: Wait) -> CommError:
    if verdict.is_deadlock:
        return DeadlockError(verdict.text)
    return PeerError(f"{wait.call} cannot finish on job rank {status.rank}, because {verdict.text}{wait.callers}")


class _Watchdog(threading.Thread):
    """Ends a join that the job's status shows to be hopeless.

    The user's thread stays in the driver's join, where the driver can see it as a part of other cycles. A driver has
    no call that cancels a join, but it fails one that the same rank enters twice.
    """

    def __init__(self, status: JobStatus, wait: Wait, join_again: Callable[[], object]) -> None:
        super().__init__(name="npurt join watchdog", daemon=True)
        self.verdict: Verdict | None = None
        self._job_status, self._wait, self._join_again = status, wait, join_again
        self._is_over = threading.Event()

    def run(self) -> None:
        while self.verdict is None and not self._is_over.wait(_CHECK_INTERVAL_SECONDS):
            try:
                self.verdict = self._job_status.judge(self._wait)
            except dist.DistError:
                self.verdict = _NO_STORE
        if not self._is_over.wait(_GRACE_SECONDS):
            with contextlib.suppress(NpurtError):
                self._join_again()

    def stop(self) -> None:
        """Wait a moment for its end: a thread that is inside torch when Python ends would abort the process."""
        self._is_over.set()
        if self.is_alive():
            self.join(_GRACE_SECONDS)
