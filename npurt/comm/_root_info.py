"""What ranks share in order to find each other."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable

from npurt.bootstrap import MAX_NBYTES, Launch
from npurt.driver import Capability
from npurt.engine import current_runtime
from npurt.runtime import describe

_MAGIC = b"npurt\x00\x01"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sIB")  # then the driver's name and the driver's bytes


class RootInfo:
    """The ticket to one communicator. Create it once, and hand it to every rank by any means.

    Its creator need not be a rank, but must live until all have joined. Whoever has it can join.
    """

    __slots__ = ("_creator", "_driver", "_payload")
    _creator: int | None
    _driver: str
    _payload: bytes

    def __init__(self) -> None:
        raise TypeError("use RootInfo.create() for a new root info, or RootInfo.from_bytes() for one received")

    @classmethod
    def create(cls) -> RootInfo:
        """Open the rendezvous for a new communicator in this process."""
        return create_root_info(None, spans_hosts=False)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview, /) -> RootInfo:
        """Undo `bytes(info)`."""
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
    return info


def from_rank_zero(data: bytes) -> RootInfo:
    """Read a root info that rank 0 is known to have made, so that its end can be laid to that rank."""
    info = RootInfo.from_bytes(data)
    info._creator = 0
    return info


def create_root_info(device: int | None, *, spans_hosts: bool) -> RootInfo:
    runtime = current_runtime()
    runtime.require(Capability.COMMUNICATION, "RootInfo")
    return _make(runtime.settings.driver, runtime.driver.create_root_info(device, spans_hosts))


def share_root_info(launch: Launch, device: int, timeout: float) -> RootInfo:
    """Create a root info on rank 0, and return it on every rank."""
    from npurt.bootstrap.store import choose_store  # this loads `socket`

    if launch.size == 1:
        return create_root_info(device, spans_hosts=False)
    store = choose_store(launch)
    data = bytes(create_root_info(device, spans_hosts=launch.spans_hosts)) if launch.rank == 0 else b""
    return from_rank_zero(store.broadcast(data, timeout))
