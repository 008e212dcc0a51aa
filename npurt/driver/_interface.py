"""What a driver implements: devices, memory, streams and events."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from npurt.config import Settings
from npurt.driver._chips import Chip
from npurt.driver._comm import DriverComm, Membership
from npurt.driver._label import Label, ReplayLabel
from npurt.driver._strided import PeerCopy, StridedCopy, StridedElementwise
from npurt.errors import UnsupportedError

SEAM_VERSION = 1
"""The version of the driver interface. It is provisional until a driver has run on hardware."""

FailureHandler = Callable[[Label, BaseException], None]
"""What a stream calls when its work raises, with that work's label and the exception."""


class Capability(enum.Enum):
    """An optional feature, which a driver declares in `Driver.capabilities`. Each value describes it, for messages."""

    HOST_ACCESS = "device memory that the host can address"
    STRIDED_COPY = "copies of strided views and lists of rows"
    STRIDED_ELEMENTWISE = "element-wise operations on strided views"
    PEER_ACCESS = "copies and waits between devices"
    EVENT_TIMING = "timing events"
    VIRTUAL_MEMORY = "virtual device memory"
    HOST_VIRTUAL_MEMORY = "virtual pinned memory"
    COMMUNICATION = "communicators"
    WINDOWS = "windows that peers write into"
    SKIP_AFTER_FAILURE = "skipping the work behind a failure"
    DIAGNOSIS = "detection of mismatches, deadlocks and dead peers"
    MATMUL = "matrix products"
    DLPACK = "a DLPack device type"
    DRY_RUN = "dry runs"


class CopyKind(enum.Enum):
    """The direction of a copy, which says whether each of its addresses is in host or device memory."""

    HOST_TO_DEVICE = enum.auto()
    DEVICE_TO_HOST = enum.auto()
    DEVICE_TO_DEVICE = enum.auto()


class DeviceInfo(NamedTuple):
    """The fixed properties of one device.

    Args:
        name: The device's name, as users see it.
        chip: The chip whose limits apply, or `None` for a device that runs every dtype and reduction.
        advisory: Whether going past the chip's limits only warns. Otherwise it raises `UnsupportedError`.
        block_padding: How many bytes must follow every block that is carved from a larger allocation.
    """

    name: str
    chip: Chip | None = None
    advisory: bool = False
    block_padding: int = 32


class Elementwise(NamedTuple):
    """One element-wise operation, `out = a (op) b`.

    Args:
        op: "fill", "cast", "add", "subtract", "multiply" or "divide".
        size: The number of elements in each operand.
        dtype: The type of the inputs.
        out: The device address of the output. It is exactly one of the inputs, or overlaps neither.
        out_dtype: The type of the output.
        a: The device address of the first input. "fill" has none.
        b: The device address of the second input, for arithmetic without a `scalar`.
        scalar: A 0-d array of `dtype`: the value to fill with, or the operand that takes the place of `b`.
    """

    op: str
    size: int
    dtype: np.dtype[Any]
    out: int
    out_dtype: np.dtype[Any]
    a: int = 0
    b: int = 0
    scalar: np.ndarray[Any, Any] | None = None


class Matrices(NamedTuple):
    """An operand of `Matmul`: a matrix in its last two dimensions, and a batch of them in any others.

    Args:
        address: The device address of the first element.
        shape: From two to six dimensions, none of which is 0.
        strides: The bytes from one element to the next in each dimension. Each is a positive multiple of the
            element's size.
    """

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Matmul(NamedTuple):
    """A matrix product, `out = a @ b`, whose batches broadcast as in NumPy. Sums are accumulated in float32.

    Args:
        dtype: The type of all three operands: float16, bfloat16 or float32.
        a: The left operand, `[..., m, k]`.
        b: The right operand, `[..., k, n]`.
        out: The result, `[..., m, n]`. It shares no element with `a` or `b`.
    """

    dtype: np.dtype[Any]
    a: Matrices
    b: Matrices
    out: Matrices


class DriverEvent(ABC):
    """One point in a stream, recorded once. It lives for as long as it is referenced.

    A finalizer can run on any thread at any moment, so an event's finalizer may only queue a release.
    """

    __slots__ = ()

    @abstractmethod
    def query(self) -> bool:
        """Test the event, without blocking.

        Returns:
            Whether the stream has reached this point.
        """

    @abstractmethod
    def synchronize(self, timeout: float | None, label: Label) -> bool:
        """Block until the stream has reached this point. Ctrl-C must be able to interrupt the wait.

        Args:
            timeout: The longest wait in seconds, or `None` for no limit.
            label: The wait's name and source line, for error messages.
        Returns:
            True, or false if `timeout` passed first.
        """

    def elapsed_ms(self, end: Any) -> float:
        """Measure the time from this event to another, without blocking. Needs `Capability.EVENT_TIMING`.

        Args:
            end: The other event. Both are timing events of one device, and both are complete.
        Returns:
            The time in milliseconds.
        Raises:
            UnsupportedError: The driver has no timing events.
        """
        raise UnsupportedError("this driver has no timing events")


class DriverStream(ABC):
    """An ordered queue of work, which runs concurrently with all other streams.

    Methods that queue work return once it is queued. Any thread may call them, but the runtime never queues on one
    stream from two threads at once.

    Attributes:
        native_handle: The vendor's handle for the stream, which users see as `Stream.native_handle`. They read it for
            each launch of their own. A driver that holds queued work back on the host must make it a property that
            waits until that work is submitted, or the launch would overtake it.
    """

    native_handle: int = 0

    @abstractmethod
    def call(self, function: Callable[[], object], label: Label) -> None:
        """Queue a function to run on the host, in stream order. It holds back this stream and no other.

        Args:
            function: The function, which takes no arguments. If it raises, call the stream's `on_failure`.
            label: The operation's name and source line, for error messages.
        """

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, kind: CopyKind, label: Label) -> None:
        """Queue a copy between two ranges that do not overlap. They may have any alignment, and host memory is pinned.

        Args:
            target: The address to copy to.
            source: The address to copy from.
            nbytes: How many bytes to copy, more than 0.
            kind: The direction of the copy.
            label: The operation's name and source line, for error messages.
        """

    def copy_strided(self, work: StridedCopy, label: Label) -> None:
        """Queue a copy of more than one run of bytes. Needs `Capability.STRIDED_COPY`.

        Args:
            work: The runs. Those in device memory are on this stream's device.
            label: The operation's name and source line, for error messages.
        Raises:
            UnsupportedError: The driver has no strided copies.
        """
        raise UnsupportedError("this driver has no strided copies")

    def copy_peer(self, work: PeerCopy, label: Label) -> None:
        """Queue a copy between two devices, ordered with this stream and no other. Needs `Capability.PEER_ACCESS`.

        Args:
            work: The runs and the devices. This stream is on one of the two. If they cannot reach each other's memory,
                the driver copies through the host.
            label: The operation's name and source line, for error messages.
        Raises:
            UnsupportedError: The driver has no copies between devices.
        """
        raise UnsupportedError("this driver has no copies between devices")

    def wait_peer(self, event: Any, label: Label) -> None:
        """Do what `wait` does, for an event of another device. Needs `Capability.PEER_ACCESS`.

        The caller must not block. A device that cannot wait for another can be held back by a host function instead.

        Args:
            event: A `DriverEvent` of another device of this process.
            label: The wait's name and source line, for error messages.
        Raises:
            UnsupportedError: The driver has no waits between devices.
        """
        raise UnsupportedError("this driver has no waits between devices")

    def elementwise_strided(self, work: StridedElementwise, label: Label) -> None:
        """Queue an element-wise operation on strided views. Needs `Capability.STRIDED_ELEMENTWISE`.

        Args:
            work: The operation and its operands, which have two or more elements.
            label: The operation's name and source line, for error messages.
        Raises:
            UnsupportedError: The driver has no such operations.
        """
        raise UnsupportedError("this driver has no element-wise operations on strided views")

    @abstractmethod
    def elementwise(self, work: Elementwise, label: Label) -> None:
        """Queue an element-wise operation.

        Args:
            work: The operation and its operands, which have one or more elements.
            label: The operation's name and source line, for error messages.
        """

    def matmul(self, work: Matmul, label: Label) -> None:
        """Queue a matrix product. Needs `Capability.MATMUL`.

        Args:
            work: The product and its operands.
            label: The operation's name and source line, for error messages.
        Raises:
            UnsupportedError: The driver has no matrix products.
        """
        raise UnsupportedError("this driver has no matrix products")

    def launch_native(self, function: Callable[[int], object], label: Label) -> None:
        """Call a function now, on this thread, that queues the user's own work on this stream.

        Override it to make the device current for the call, or to note that the stream has new work.

        Args:
            function: The function, which takes `native_handle`. Let its exceptions pass.
            label: The operation's name and source line, for error messages.
        """
        function(self.native_handle)

    @abstractmethod
    def record(self, timing: bool) -> DriverEvent:
        """Record an event after all that is queued now, without blocking.

        Args:
            timing: Whether the event must support `DriverEvent.elapsed_ms`.
        Returns:
            A new event.
        """

    @abstractmethod
    def wait(self, event: Any, label: Label) -> None:
        """Hold back the work that is queued later until an event is complete. The host does not block.

        Args:
            event: A `DriverEvent` of this stream's device.
            label: The wait's name and source line, for error messages.
        """

    @abstractmethod
    def query(self) -> bool:
        """Test the stream, without blocking.

        Returns:
            Whether all queued work is done.
        """

    @abstractmethod
    def synchronize(self, timeout: float | None, label: Label) -> bool:
        """Block until all that is queued now is done. Ctrl-C must be able to interrupt the wait.

        Args:
            timeout: The longest wait in seconds, or `None` for no limit.
            label: The wait's name and source line, for error messages.
        Returns:
            True, or false if `timeout` passed first.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the stream without waiting. It is idle, unless the process is failing."""


class DriverGraph(ABC):
    """Work that was recorded once, and can be run many times. `Driver.create_graph` makes one."""

    @abstractmethod
    def launch(self, stream: Any, label: ReplayLabel) -> None:
        """Queue one run of the work, which begins after all that `stream` holds and ends before all that it gets later.

        Args:
            stream: A `DriverStream` of the graph's device.
            label: The replay. If an operation raises, call `label.on_failure` with `label.of(its label)`.
        """

    def close(self) -> None:  # noqa: B027
        """Release the graph without waiting. No run of it is unfinished, unless the process is failing."""


GraphWork = Callable[[Sequence[DriverStream], ReplayLabel | None], None]
"""Queues a graph's work on the streams that it is given, with the labels of a replay or else those of the capture.

Each stream but the first begins by waiting for another, and the first ends by waiting for them all. It queries nothing.
"""


class VirtualMemory(ABC):
    """Address ranges that are backed with memory one granule at a time, for expandable segments."""

    @abstractmethod
    def reserve(self, nbytes: int) -> int:
        """Reserve a new range of addresses, with no memory behind it.

        Args:
            nbytes: The size of the range.
        Returns:
            The start of the range, aligned to 16 KiB or more.
        """

    @abstractmethod
    def map(self, address: int, nbytes: int) -> None:
        """Back one granule of a reserved range with memory.

        Args:
            address: The start of the granule.
            nbytes: The size of the granule.
        Raises:
            OutOfMemoryError: There is not enough free memory.
        """

    @abstractmethod
    def unmap(self, address: int, nbytes: int) -> None:
        """Release the memory of one granule. Its addresses stay reserved.

        Args:
            address: The address that was passed to `map`.
            nbytes: The size that was passed to `map`.
        """

    @abstractmethod
    def release(self, address: int) -> None:
        """Give up a reserved range. Nothing in it is mapped.

        Args:
            address: The address that `reserve` returned.
        """


class Driver(ABC):
    """A kind of device. Register a subclass under the entry-point group `npurt.drivers`.

    Args:
        settings: The runtime's settings, which are kept as `self.settings`.
    Attributes:
        seam_version: The version of the driver interface that the subclass was written for. `load_driver` refuses
            a driver whose version is not `SEAM_VERSION`.
        capabilities: The optional features that the driver implements.
        is_simulator: Whether the devices are simulated. The race checker is then on by default, `npurt run` starts
            the driver to count them, and npurt's exit hook need not run before that of a vendor's other libraries.
        holds_work_back: Whether work that follows a host function stays on the host until that has run, so that
            `DriverStream.native_handle` and `launch_native` may block. The runtime refuses those inside a `hold`.
        visible_devices_variable: The environment variable that selects the devices of a process, if there is one.
        device_count_variable: The environment variable that sets how many devices there are, if there is one.
        out_of_memory_advice: A way to get more device memory, if there is one. It completes "Try to ...".
        variable_prefixes: How the names of the driver's and its vendor's environment variables begin.
            `npurt.testing.fresh_runtime` accepts those as settings.
        dlpack_device_type: With `Capability.DLPACK`, the `DLDeviceType` under which device arrays are exported. A
            capsule's device id is the device's index.
    Raises:
        DriverError: The driver cannot work here. The message must say what to do about it.
    """

    seam_version: ClassVar[int]
    capabilities: frozenset[Capability] = frozenset()
    is_simulator: ClassVar[bool] = False
    holds_work_back: ClassVar[bool] = False
    visible_devices_variable: ClassVar[str | None] = None
    device_count_variable: ClassVar[str | None] = None
    out_of_memory_advice: ClassVar[str | None] = None
    variable_prefixes: ClassVar[tuple[str, ...]] = ()
    dlpack_device_type: int

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def device_count(self) -> int:
        """Count the devices that this process can use.

        Returns:
            The number of devices. Their indices start at 0.
        """

    @abstractmethod
    def device_info(self, device: int) -> DeviceInfo:
        """Describe a device.

        Args:
            device: The device's index.
        Returns:
            Its name and limits.
        """

    @abstractmethod
    def mem_info(self, device: int) -> tuple[int, int]:
        """Report a device's memory.

        Args:
            device: The device's index.
        Returns:
            Its free bytes and its total bytes.
        """

    @abstractmethod
    def allocate(self, device: int | None, nbytes: int) -> int:
        """Allocate memory, which is ready for use when the call returns.

        Args:
            device: The device's index, or `None` for pinned host memory.
            nbytes: The size, more than 0.
        Returns:
            The address of the memory, aligned to 64 bytes.
        Raises:
            OutOfMemoryError: There is not enough free memory.
        """

    @abstractmethod
    def free(self, device: int | None, address: int) -> None:
        """Release an allocation that no queued work uses.

        Args:
            device: The device's index, or `None` for pinned host memory.
            address: The address that `allocate` returned.
        """

    @abstractmethod
    def copy_now(self, device: int, target: int, source: int, nbytes: int, kind: CopyKind) -> None:
        """Copy between a device and any host memory, pinned or not. The call blocks, and is ordered with no stream.

        Args:
            device: The device's index.
            target: The address to copy to.
            source: The address to copy from.
            nbytes: How many bytes to copy.
            kind: The direction of the copy.
        """

    @abstractmethod
    def create_stream(self, device: int, name: str, on_failure: FailureHandler) -> DriverStream:
        """Make a stream.

        Args:
            device: The device's index.
            name: The stream's name, for messages.
            on_failure: The function to call with the label and the exception when the stream's work raises. The call
                must come before any wait for that work ends.
        Returns:
            A new, idle stream.
        """

    def create_graph(
        self, device: int, work: GraphWork, branches: int, create_stream: Callable[[], Any], label: Label
    ) -> DriverGraph | None:
        """Record work as a graph of the driver's own, without running it. It may block as the work's calls would.

        The runtime has checked the capture, and keeps the work's memory alive for as long as the graph is replayed.

        Args:
            device: The device's index.
            work: To be called once, with a stream of the driver's choice for each branch, and `None`.
            branches: How many streams the work needs.
            create_stream: Makes a `DriverStream` for the graph alone, which the runtime closes after the graph.
            label: The capture's name and source line, for error messages.

        Returns:
            The graph. By default it is `None`, and the runtime then queues the work again for each replay.
        """
        return None

    def resume(self, label: Label) -> None:  # noqa: B027
        """Stop skipping the work behind a failure, which the runtime is now raising.

        Work that is queued from now on must run. This matters only with `Capability.SKIP_AFTER_FAILURE`, and by
        default it does nothing.

        Args:
            label: The label that was passed to `on_failure`.
        """

    def virtual_memory(self, device: int | None) -> VirtualMemory:
        """Give access to virtual memory.

        Needs `Capability.VIRTUAL_MEMORY` for a device, or `Capability.HOST_VIRTUAL_MEMORY` for pinned memory.

        Args:
            device: The device's index, or `None` for pinned host memory.
        Returns:
            The object that reserves and maps that memory.
        Raises:
            UnsupportedError: The driver has no virtual memory.
        """
        raise UnsupportedError("this driver has no virtual memory")

    def create_root_info(self, device: int | None, spans_hosts: bool) -> bytes:
        """Open the rendezvous for a new communicator, without waiting for any rank. Needs `Capability.COMMUNICATION`.

        Args:
            device: The index of the creator's device, or `None` if it has none.
            spans_hosts: Whether the ranks are known to be on more than one host.
        Returns:
            The address of the rendezvous, which every rank will pass to `join`.
        Raises:
            UnsupportedError: The driver has no communicators.
        """
        raise UnsupportedError("this driver has no communicators")

    def join(self, root_info: bytes, member: Membership, label: Label) -> DriverComm:
        """Join a communicator, and block until every rank has joined. Needs `Capability.COMMUNICATION`.

        Args:
            root_info: What `create_root_info` returned, possibly in another process.
            member: This rank, and the communicator's size and options.
            label: The call's name and source line, for error messages.
        Returns:
            This rank's part of the communicator.
        Raises:
            CommError: The ranks did not all join within `member.timeout`, or they disagree.
            UnsupportedError: The driver has no communicators.
        """
        raise UnsupportedError("this driver has no communicators")

    def close(self) -> None:  # noqa: B027
        """Release what the driver still holds. Memory that the runtime has not freed must stay readable."""
