"""The driver's entry point, which creates memory, streams and communicators."""

from __future__ import annotations

import ctypes
import secrets
from collections.abc import Callable
from functools import partial

from npurt.config import Settings, is_only_rank
from npurt.driver import (
    CHIPS,
    SEAM_VERSION,
    Capability,
    CopyKind,
    DeviceInfo,
    Driver,
    DriverComm,
    FailureHandler,
    GraphWork,
    Group,
    JoinLabel,
    Label,
    Membership,
    format_site,
)
from npurt.errors import CommError, UnsupportedError
from npurt_cpu import _system
from npurt_cpu._graph import CpuGraph, record_graph
from npurt_cpu._stream import CpuStream, Fault
from npurt_cpu.comm import MAX_RANKS, DeadlockDetector, Endpoint, JoinRequest, OnlyRankComm, RootPayload, encode
from npurt_cpu.comm.first_contact import ClockedStream, FirstContactChecker
from npurt_cpu.memory import Memory, PinnedMemory
from npurt_cpu.transport import (
    RendezvousServer,
    Transport,
    TransportUnavailableError,
    default_transport,
    load_transport,
)


class CpuDriver(Driver):
    """Simulated devices, whose number, size and chip come from the `NPURT_CPU_*` settings."""

    seam_version = SEAM_VERSION
    is_simulator = True
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    device_count_variable = "NPURT_CPU_DEVICES"
    out_of_memory_advice = "simulate a larger device with NPURT_CPU_MEMORY"
    variable_prefixes = ("ASCEND_", "HCCL_")
    capabilities = frozenset(
        {
            Capability.HOST_ACCESS,
            Capability.STRIDED_COPY,
            Capability.STRIDED_ELEMENTWISE,
            Capability.PEER_ACCESS,
            Capability.EVENT_TIMING,
            Capability.VIRTUAL_MEMORY,
            Capability.HOST_VIRTUAL_MEMORY,
            Capability.COMMUNICATION,
            Capability.WINDOWS,
            Capability.SKIP_AFTER_FAILURE,
            Capability.DIAGNOSIS,
            Capability.MATMUL,
            Capability.DRY_RUN,
        }
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        _system.allow_enough_descriptors()
        self._physical = settings.visible_devices(settings.cpu_devices)
        """The physical number of each visible device."""
        self._memories: dict[int | None, Memory] = {}
        self._uncleared: dict[Label, Fault] = {}
        """The failures that have not been raised to the program yet, by the operation that failed."""
        self._detector = DeadlockDetector()
        self._first_contact = FirstContactChecker(self._detector)
        self._transports: dict[str, Transport] = {}
        self._servers: set[RendezvousServer] = set()

    @property
    def _is_named_chip(self) -> bool:
        return self.settings.cpu_chip != "generic"

    @property
    def _is_only_rank(self) -> bool:
        return self.settings.cpu_dry and is_only_rank()

    def device_count(self) -> int:
        return len(self._physical)

    def device_info(self, device: int) -> DeviceInfo:
        chip = self.settings.cpu_chip
        if chip == "generic":
            return DeviceInfo("simulated NPU", CHIPS["a2"], advisory=True)
        return DeviceInfo(f"simulated {CHIPS[chip].full_name}", CHIPS[chip], block_padding=0 if chip == "950" else 32)

    def virtual_memory(self, device: int | None) -> Memory:
        """Return a device's memory, or pinned memory for `None`. Each is created at its first use."""
        if device not in self._memories:
            if device is None:
                memory: Memory = PinnedMemory(short_range=self.settings.cpu_memory)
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
        make = partial(ClockedStream, self._first_contact) if self._is_named_chip else CpuStream
        stream = make(device, name, on_failure, self._uncleared, self._memories)
        self._detector.streams[stream.native_handle] = stream
        return stream

    def create_graph(
        self, device: int, work: GraphWork, branches: int, create_stream: Callable[[], CpuStream], label: Label
    ) -> CpuGraph | None:
        return record_graph(device, work, branches, create_stream)

    def resume(self, label: Label) -> None:
        if label in self._uncleared:
            self._uncleared[label].clear()
            del self._uncleared[label]

    def create_root_info(self, device: int | None, spans_hosts: bool) -> bytes:
        if self._is_only_rank:
            return secrets.token_bytes(16)
        name = self.settings.cpu_transport or default_transport(spans_hosts)
        try:
            transport = self._transport(name)
        except TransportUnavailableError:
            # Raising here would leave the other ranks waiting for a root info. This way each fails in `join`.
            return encode(RootPayload(name, "", "", b""))
        server = transport.start_server()
        self._servers -= {other for other in list(self._servers) if other.is_done}
        self._servers.add(server)
        return encode(server.root)

    def join(self, root_info: bytes, member: Membership, label: Label) -> DriverComm:
        if self._is_only_rank:
            return OnlyRankComm(member, self.virtual_memory(member.device))
        root = RootPayload.parse(root_info)
        if member.size > MAX_RANKS:
            raise UnsupportedError(f"size is {member.size}, but the cpu driver takes {MAX_RANKS} ranks at most")
        try:
            transport = self._transport(root.transport)
        except TransportUnavailableError as error:
            raise CommError(f"rank {member.rank} {error}") from error.__cause__
        identity = root.identity
        if not isinstance(label, JoinLabel):  # a driver that wraps this one may have made its own
            label = JoinLabel(label.name, label.site, Group(member.name), "the timeout")
        is_watched = self._is_named_chip and member.size > 1 and not transport.comm_class.spans_hosts
        if is_watched:
            self._first_contact.note_join(identity, member, label)
        with self._detector.joining(identity, member, label):
            connection = transport.join(root, self._join_request(root, member, label), member, self._detector)
        endpoint = Endpoint(identity, member, label, connection.mailbox, self._detector)
        self._detector.add(endpoint, connection.peer_graph_files)
        self._detector.note_user(member.device)
        comm = transport.comm_class(endpoint, self.virtual_memory(member.device), self._detector)
        if is_watched:
            comm.watcher = self._first_contact.watch(endpoint, connection.peer_graph_files)
        return comm

    def close(self) -> None:
        for server in list(self._servers):
            server.close()
        for transport in list(self._transports.values()):
            transport.close()
        self._first_contact.close()
        self._detector.close()

    def _transport(self, name: str) -> Transport:
        if name not in self._transports:
            self._transports.setdefault(name, load_transport(name))  # ranks that are threads must get the same one
        return self._transports[name]

    def _join_request(self, root: RootPayload, member: Membership, label: Label) -> JoinRequest:
        return JoinRequest(
            token=root.token,
            rank=member.rank,
            size=member.size,
            buffer_size_mb=member.buffer_size_mb or 0,
            timeout=member.timeout,
            device=f"device {self._physical[member.device]} of {_system.node_identity()}",
            process=self._detector.identity,
            site=format_site(label.site)[-1000:].encode(errors="backslashreplace").decode(),
        )
