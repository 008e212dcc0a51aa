"""Choosing the store that this rank's launcher offers."""

from __future__ import annotations

import os

from npurt.bootstrap._launchers import Launch, find_launcher_fd, find_master_address
from npurt.bootstrap.store._launcher import LauncherStore
from npurt.bootstrap.store._mpi import MpiStore, has_mpi
from npurt.bootstrap.store._store import Store
from npurt.bootstrap.store._tcp import TcpStore
from npurt.bootstrap.store._torch import TorchStore
from npurt.config import parse_bool
from npurt.errors import ConfigError


def choose_store(launch: Launch) -> Store:
    """Return the store for a job of several ranks, or raise `ConfigError` if nothing leads to rank 0."""
    rank, size = launch.rank, launch.size
    if (fd := find_launcher_fd()) is not None:
        return LauncherStore(rank, size, fd)
    address = find_master_address(launch)
    # With neither mpi4py nor an address, MpiStore raises the error that names both remedies.
    if launch.family == "mpi" and (has_mpi() or address is None):
        return MpiStore(rank, size)
    if address is None:
        raise _nowhere_to_meet(launch)
    if parse_bool(os.environ.get("TORCHELASTIC_USE_AGENT_STORE") or "0"):  # the agent already holds the port
        return TorchStore(rank, size, address)
    return TcpStore(rank, size, address)


def _nowhere_to_meet(launch: Launch) -> ConfigError:
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name, "").strip()]
    source = " by RANK_ID and RANK_SIZE" if launch.family == "script" else ""
    table = " (npurt does not read RANK_TABLE_FILE)" if "RANK_TABLE_FILE" in os.environ else ""
    return ConfigError(
        f"this is rank {launch.rank} of {launch.size}{source}, but without {' and '.join(missing)} the ranks have "
        f"nowhere to meet{table}; on every rank, set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port "
        "there, or start the ranks with `npurt run`"
    )
