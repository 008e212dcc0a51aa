"""The environment variables that launchers set: which rank this process is, and where rank 0 listens."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from npurt.errors import ConfigError

LAUNCHER_VARIABLE = "_NPURT_LAUNCHER"
"""`npurt run` sets this to `PID:FD`: its own process id, and the descriptor of a socket that leads to it."""

GRACE_SECONDS = 1.5
"""How long the other ranks get, after one has failed, to notice the failure and end by themselves."""

Address = tuple[str, int]
"""A host and a port."""


class _Family(NamedTuple):
    """The names of the variables that one kind of launcher sets."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str


_FAMILIES = (  # launchers nest and variables are inherited, so the innermost kinds come first
    _Family("variables", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    _Family(
        "mpi",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    _Family("mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _Family("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
)
_SCRIPT = _Family("script", "RANK_ID", "RANK_SIZE", "DEVICE_ID", "")
"""What Ascend's launch scripts export. They often do so around another launcher, with one value for all its ranks."""


class Launch(NamedTuple):
    """This process's place in its job.

    Attributes:
        family: The kind of launcher: "variables" (which covers torchrun and `npurt run`), "mpi", "srun",
            "script" or "none".
        rank: This process's rank in the job.
        size: The number of ranks in the job.
        local_rank: Its rank among those on this host, if the launcher says.
        spans_hosts: Whether the job is known to run on more than one host.
    """

    family: str
    rank: int
    size: int
    local_rank: int | None
    spans_hosts: bool

    def device_index(self, device_count: int) -> int:
        """Return the device that this rank uses by default, given how many it can see."""
        if device_count == 1:  # the launcher shows each rank its own device
            return 0
        return self.rank % max(device_count, 1) if self.local_rank is None else self.local_rank


def _number(variable: str, low: int = 0, high: int = 2**31 - 1) -> int | None:
    """Return a variable's value as a whole number from `low` to `high`, or `None` if it is unset or blank."""
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    if not re.fullmatch(r"\d{1,10}", text, re.ASCII) or not low <= int(text) <= high:
        raise ConfigError(f"{variable}={os.environ[variable]!r}: expected a whole number from {low} to {high}")
    return int(text)


def find_launch() -> Launch:
    """Return this process's place in its job. Without a launcher, it is the only rank.

    All values come from one family of variables. Mixing families could pair the rank from an inner launcher, such as
    torchrun, with the size from the outer one that started it, such as srun.
    """
    launch = _find_launcher()
    # A script may run in each of srun's tasks and start several ranks there, but no other launcher starts one.
    if launch is None or (launch.family == "srun" and _script_size() > launch.size):
        return _read_script_variables()
    return launch


def _find_launcher() -> Launch | None:
    for family in _FAMILIES:
        size = _number(family.size, 1)
        if family.name == "srun" and size is None and _number("SLURM_STEP_ID", high=10**10) is not None:
            size = _number("SLURM_NTASKS", 1)
        rank = _number(family.rank, high=(size or 2**31) - 1)
        if rank is None or size is None:
            if family.name == "variables" and (rank is not None or (size or 1) > 1) and _script_size() <= 1:
                raise _incomplete(family)
            continue
        local_rank, local_size = _number(family.local_rank), _number(family.local_size)
        if family.name == "mpi" and local_rank is None and "SLURM_STEP_ID" in os.environ:
            continue  # srun's PMI plug-in sets only some of MPICH's variables
        if family.name == "srun":
            spans_hosts = not re.fullmatch(r"\d*", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
        else:
            spans_hosts = local_size is not None and local_size < size
        return Launch(family.name, rank, size, local_rank, spans_hosts)
    return None


def _is_number(variable: str) -> bool:
    return re.fullmatch(r"\d{1,9}", os.environ.get(variable, "").strip(), re.ASCII) is not None


def _script_size() -> int:
    """Return the size of the job that a script's variables describe, or 0 if they are incomplete or invalid."""
    return int(os.environ[_SCRIPT.size]) if _is_number(_SCRIPT.rank) and _is_number(_SCRIPT.size) else 0


def _read_script_variables() -> Launch:
    """Return the place that a script's variables give. Scripts for a single rank set any of them, or none."""
    size = _number(_SCRIPT.size, 1)
    rank = _number(_SCRIPT.rank, high=(size or 2**31) - 1)
    if rank is not None and size is not None:
        return Launch(_SCRIPT.name, rank, size, _number(_SCRIPT.local_rank), False)
    if rank or (size or 1) > 1:
        raise _incomplete(_SCRIPT)
    # Unrelated software also sets DEVICE_ID, so by itself it counts only if it is a number.
    return Launch("none", 0, 1, _number(_SCRIPT.local_rank) if _is_number(_SCRIPT.local_rank) else 0, False)


def _incomplete(family: _Family) -> ConfigError:
    return ConfigError(f"only one of {family.rank} and {family.size} is set; set both, or neither for a single rank")


def find_launcher_fd() -> int | None:
    """Return the socket that leads to `npurt run`, or `None` if that is not this process's parent.

    The children of a rank inherit the variable but not the socket, so the parent's process id must match.
    """
    parent, _, fd = os.environ.get(LAUNCHER_VARIABLE, "").partition(":")
    return int(fd) if parent == str(os.getppid()) else None


def find_master_address(launch: Launch) -> Address | None:
    """Return `MASTER_ADDR` and `MASTER_PORT`, or `None` if one is missing.

    Slurm sets neither. There, the defaults are the step's first host and a port derived from the job and step ids.
    """
    host, port = os.environ.get("MASTER_ADDR", "").strip(), _number("MASTER_PORT", 1, 65535)
    if launch.family == "srun":
        host = host or _first_host(os.environ.get("SLURM_STEP_NODELIST", ""))
        port = port or 20000 + ((_number("SLURM_JOB_ID") or 0) * 16 + (_number("SLURM_STEP_ID") or 0)) % 10000
    if not host or not port:
        return None
    return host.removeprefix("[").removesuffix("]"), port


def _first_host(node_list: str) -> str:
    """Return the first name of a Slurm list such as `node[07-09,12],other`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]
