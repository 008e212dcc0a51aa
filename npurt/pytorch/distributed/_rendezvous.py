"""Joining a process group's communicator, which the first call that needs it does."""

from __future__ import annotations

import os
from typing import Any

from npurt.bootstrap import find_launch
from npurt.comm import Communicator, RootInfo, create_root_info, join_group
from npurt.driver import Group, Membership
from npurt.errors import ConfigError


def join(call: str, store: Any, key: str, member: Membership, group: Group) -> Communicator:
    """Block until the group's ranks have all come here with the same `key`.

    Whichever rank is first makes the root info. So no rank waits long in the store, where npurt cannot see it.
    """
    key = f"npurt/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{key}"
    # torchrun's store outlives `destroy_process_group`, after which the names of groups come round again.
    generation, place = divmod(store.add(key, 1) - 1, member.size)
    if place == 0:
        root_info = create_root_info(member.device, spans_hosts=member.size > 1 and _spans_hosts())
        store.set(f"{key}/{generation}", b"%d %b" % (member.rank, bytes(root_info)))
    creator, _, data = store.get(f"{key}/{generation}").partition(b" ")
    return join_group(call, RootInfo.from_bytes(data), member._replace(creator=int(creator)), group)


def _spans_hosts() -> bool:
    try:
        return find_launch().spans_hosts
    except ConfigError:  # torch takes the rank and the size as arguments too, so the variables may be incomplete
        return False
