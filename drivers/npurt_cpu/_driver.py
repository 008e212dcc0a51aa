"""The driver itself: devices, and the choice of transport."""

from __future__ import annotations

import ctypes
import hashlib
import os

from npurt.config import Settings
from npurt.driver import (
    CHIPS,
    SEAM_VERSION,
    Capability,
    CopyKind,
    DeviceInfo,
    Driver,
    DriverComm,
    FailureHandler,
    Label,
    Membership,
    format_site,
)
from npurt.errors import CommError, UnsupportedError
from npurt_cpu import _system
from npurt_cpu._stream import CpuStream, Fault
from npurt_cpu.comm import MAX_RANKS, CpuComm, DeadlockDetector, Endpoint, JoinRequest, RootPayload, encode
from npurt_cpu.memory import Memory
from npurt_cpu.transport import NEEDS_MPI, RendezvousServer
from npurt_cpu.transport.local import DirectComm, LocalRendezvousServer, RendezvousClient


class CpuDriver(Driver):
    seam_version = SEAM_VERSION
    capabilities = frozenset(
        {
            Capability.HOST_ACCESS,
            Capability.EVENT_TIMING,
            Capability.VIRTUAL_MEMORY,
            Capability.HOST_VIRTUAL_MEMORY,
            Capability.COMMUNICATION,
            Capability.WINDOWS,
            Capability.SKIP_AFTER_FAILURE,
            Capability.DIAGNOSIS,
        }
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._physical = settings.visible_devices(settings.cpu_devices)
        self._memories: dict[int | None, Memory] = {}
        self._uncleared: dict[Label, Fault] = {}
        self._detector = DeadlockDetector()
        self._client = RendezvousClient()
        self._servers: set[RendezvousServer] = set()

    def device_count(self) -> int:
        return len(self._physical)

    def device_info(self, device: int) -> DeviceInfo:
        chip = self.settings.cpu_chip
        if chip == "generic":
            return DeviceInfo("simulated NPU", CHIPS["a2"], advisory=True)
        return DeviceInfo(f"simulated Ascend {CHIPS[chip].name}", CHIPS[chip], block_padding=0 if chip == "950" else 32)

    def virtual_memory(self, device: int | None) -> Memory:
        if device not in self._memories:
            if device is None:
                memory = Memory(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 256 << 20)
            else:
                memory = Memory(self.settings.cpu_memory, self.settings.cpu_memory)
            self._memories.setdefault(device, memory)
        return self._memories[device]

    def mem_info(self, device: int) -> tuple[int, int]:
        memory = self.virtual_memory(device)
        return memory.capacity - memory.used, memory.capacity

    def allocate(self, device: int | None, nbytes: int) -> int:
        return self.virtual_memory(device).allocate(nbytes)

    def free(self, device: int | None, address: int) -> None:
        self.virtual_memory(device).free(address)

    def copy_now(self, device: int, target: int, source: int, nbytes: int, kind: CopyKind) -> None:
        ctypes.memmove(target, source, nbytes)

    def create_stream(self, device: int, name: str, on_failure: FailureHandler) -> CpuStream:
        stream = CpuStream(device, name, on_failure, self._uncleared, self._memories)
        self._detector.streams[stream.native_handle] = stream
        return stream

    def resume(self, label: Label) -> None:
        if label in self._uncleared:
            self._uncleared[label].clear()
            del self._uncleared[label]

    def create_root_info(self, device: int | None, spans_hosts: bool) -> bytes:
        server: RendezvousServer
        if (self.settings.cpu_transport or ("mpi" if spans_hosts else "direct")) == "direct":
            server = LocalRendezvousServer()
        else:
            try:
                from npurt_cpu.transport.mpi import MpiRendezvousServer
            except (ImportError, RuntimeError):  # mpi4py raises the second when it finds no MPI library
                return encode(RootPayload("mpi", "", "", b""))  # so that every rank gets the error, on joining
            server = MpiRendezvousServer()
        self._servers -= {other for other in list(self._servers) if other.is_done}
        self._servers.add(server)
        return encode(server.root)

    def join(self, root_info: bytes, member: Membership, label: Label) -> DriverComm:
        root = RootPayload.parse(root_info)
        if member.size > MAX_RANKS:
            raise UnsupportedError(f"size is {member.size}, but the cpu driver takes {MAX_RANKS} ranks at most")
        device = f"device {self._physical[member.device]} of host {_system.host_identity()}"
        site = format_site(label.site)[-1000:].encode(errors="backslashreplace").decode()
        buffer_size_mb = member.buffer_size_mb or 0
        request = JoinRequest(
            root.token,
            member.rank,
            member.size,
            buffer_size_mb,
            member.timeout,
            device,
            self._detector.identity,
            site,
        )
        kind: type[CpuComm] = DirectComm
        if root.transport == "direct":
            mailbox, graph_files = self._client.join(root, request, self._detector.graph_file(), member.creator)
        else:
            try:
                from npurt_cpu.transport.mpi import MpiComm, join_over_mpi
            except (ImportError, RuntimeError) as error:
                raise CommError(f"rank {member.rank} cannot load MPI ({error}); {NEEDS_MPI}") from error
            kind, mailbox, graph_files = MpiComm, join_over_mpi(root, request), []
        endpoint = Endpoint(hashlib.sha256(root.token).hexdigest()[:12], member, mailbox, self._detector)
        self._detector.add(endpoint, graph_files)
        self._detector.note_user(member.device)
        return kind(endpoint, self.virtual_memory(member.device), self._detector)

    def close(self) -> None:
        for server in list(self._servers):
            server.close()
        self._detector.close()
