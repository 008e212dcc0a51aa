"""The root info, which ranks share in order to join one communicator.

Stored pickles name this module, so `RootInfo` must stay defined in it.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable

from npurt.bootstrap import MAX_NBYTES, Launch
from npurt.driver import Capability
from npurt.driver.root_infos import recent_root_infos
from npurt.engine import current_runtime
from npurt.runtime import describe

_MAGIC = b"npurt\x00\x01"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sIB")  # magic, CRC-32, name length; then the driver's name and payload


class RootInfo:
    """The address of one communicator's rendezvous, like HCCL's `HcclRootInfo` or NCCL's `ncclUniqueId`.

    Make it once with `RootInfo.create()`, and hand it to every rank by any means: it can be pickled, or converted
    with `bytes(info)`. Its creator need not be a rank, but must live until all ranks have joined. Whoever has it
    can join.

    Raises:
        TypeError: The class was called directly. Use `create` or `from_bytes`.
    Example:
        >>> info = npurt.RootInfo.create()
        >>> def join(world, data):
        ...     received = npurt.RootInfo.from_bytes(data)
        ...     with npurt.Communicator(received, rank=world.rank, size=2, device=world.device) as comm:
        ...         return comm.rank
        >>> npurt.spawn(join, 2, args=(bytes(info),), mode="thread")
        [0, 1]
    """

    __slots__ = ("_creator", "_driver", "_payload")
    _creator: int | None
    _driver: str
    _payload: bytes

    def __init__(self) -> None:
        raise TypeError("use RootInfo.create() for a new root info, or RootInfo.from_bytes() for one received")

    @classmethod
    def create(cls) -> RootInfo:
        """Open the rendezvous for a new communicator in this process. The call does not wait for any rank.

        Returns:
            A root info that serves one communicator.
        Raises:
            UnsupportedError: The driver has no communicators.
            DriverError: The driver cannot load, or cannot open a rendezvous.
        """
        return create_root_info(None, spans_hosts=False)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview, /) -> RootInfo:
        """Rebuild a root info from `bytes(info)`. The call does not block, and does not contact the creator.

        Args:
            data: All of `bytes(info)`, unchanged.
        Returns:
            A root info equal to the original.
        Raises:
            TypeError: `data` is not bytes-like.
            ValueError: `data` is truncated, damaged or not a root info.
        """
        try:
            data = memoryview(data).tobytes()
        except TypeError:
            raise TypeError(f"RootInfo.from_bytes takes bytes, not {describe(data)}") from None
        body = data[_HEADER.size :]
        magic, checksum, length = _HEADER.unpack_from(data) if body else (b"", 0, 0)
        if magic != _MAGIC or len(data) > MAX_NBYTES or checksum != zlib.crc32(body, length):
            raise ValueError(f"these {len(data)} bytes are not a root info; pass all of bytes(info), unchanged")
        return _make(body[:length].decode(errors="replace"), body[length:])

    def __bytes__(self) -> bytes:
        name = self._driver.encode()
        body = name + self._payload
        return _HEADER.pack(_MAGIC, zlib.crc32(body, len(name)), len(name)) + body

    def __reduce__(self) -> tuple[Callable[[bytes], RootInfo], tuple[bytes]]:
        return RootInfo.from_bytes, (bytes(self),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RootInfo) and bytes(self) == bytes(other)

    def __hash__(self) -> int:
        return hash(self._payload)

    def __repr__(self) -> str:
        return f"<npurt.RootInfo for driver {self._driver!r}>"


def _make(driver: str, payload: bytes) -> RootInfo:
    info = object.__new__(RootInfo)
    info._driver, info._payload, info._creator = driver, payload, None
    recent_root_infos.append(payload)
    return info


def from_rank_zero(data: bytes) -> RootInfo:
    """Rebuild a root info that rank 0 is known to have made, so that errors can name that rank if it dies."""
    info = RootInfo.from_bytes(data)
    info._creator = 0
    return info


def create_root_info(device: int | None, *, spans_hosts: bool) -> RootInfo:
    """Have the driver open a rendezvous, from `device` if the creator has one."""
    runtime = current_runtime()
    runtime.require(Capability.COMMUNICATION, "RootInfo")
    return _make(runtime.settings.driver, runtime.driver.create_root_info(device, spans_hosts))


def share_root_info(launch: Launch, device: int, timeout: float) -> RootInfo:
    """Create a root info on rank 0 of a launcher's job, and return it on every rank. Every rank must call it."""
    from npurt.bootstrap.store import choose_store  # this loads `socket`

    if launch.size == 1 or current_runtime().services.is_only_rank:
        return create_root_info(device, spans_hosts=False)
    store = choose_store(launch)
    data = bytes(create_root_info(device, spans_hosts=launch.spans_hosts)) if launch.rank == 0 else b""
    return from_rank_zero(store.broadcast(data, timeout))
