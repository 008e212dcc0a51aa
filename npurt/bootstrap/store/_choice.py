"""Choosing the way to rank 0 that the launcher offers."""

from __future__ import annotations

import os

from npurt.bootstrap._launchers import LAUNCHER_VARIABLE, Launch, _first_host, _number
from npurt.bootstrap.store._store import Broadcast, Store, has_mpi
from npurt.config import parse_bool
from npurt.errors import ConfigError


def choose_store(launch: Launch) -> Broadcast:
    parent, _, fd = os.environ.get(LAUNCHER_VARIABLE, "").partition(":")
    if parent == str(os.getppid()):
        return lambda store: store.at_launcher(int(fd))
    host, port = os.environ.get("MASTER_ADDR", "").strip(), _number("MASTER_PORT", 1, 65535)
    if launch.family == "mpi" and (has_mpi() or not (host and port)):
        return Store.over_mpi
    if launch.family == "srun":
        host = host or _first_host(os.environ.get("SLURM_STEP_NODELIST", ""))
        port = port or 20000 + ((_number("SLURM_JOB_ID") or 0) * 16 + (_number("SLURM_STEP_ID") or 0)) % 10000
    if not host or not port:
        raise ConfigError(
            f"this is rank {launch.rank} of {launch.size}, but MASTER_ADDR and MASTER_PORT do not say where rank 0 "
            "is; set both, or start the ranks with `npurt run`"
        )
    address = (host.removeprefix("[").removesuffix("]"), port)
    if parse_bool(os.environ.get("TORCHELASTIC_USE_AGENT_STORE") or "0"):
        return lambda store: store.in_torch_store(address)
    return lambda store: store.over_tcp(address)
