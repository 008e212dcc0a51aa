"""The operations of a stream that are the same whether it runs its work or captures it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

from npurt.driver import CopyKind, DriverStream, Elementwise, Label, Matmul, StridedCopy, StridedElementwise
from npurt_acl import _copy, _operators, _strided
from npurt_acl._device import AclDevice
from npurt_acl._launch import LaunchContext
from npurt_acl._session import Session


class QueueingStream(DriverStream):
    """A stream that turns operations into ACL calls. A subclass decides where those go, and who owns what they use."""

    acl: Session
    device: AclDevice

    @abstractmethod
    def _launch_context(self, label: Label) -> LaunchContext:
        """Return what one operation may use of the stream."""

    @abstractmethod
    def scratch(self, purpose: str, nbytes: int) -> int:
        """Return the address of temporary memory for one operation. It is pinned if the purpose begins with "host"."""

    def copy(self, target: int, source: int, nbytes: int, kind: CopyKind, label: Label) -> None:
        with self.device.current():
            _copy.queue_copy(self._launch_context(label), target, source, nbytes, kind, label)

    def elementwise(self, work: Elementwise, label: Label) -> None:
        with self.device.current():
            _operators.queue_elementwise(self._launch_context(label), work)

    def copy_strided(self, work: StridedCopy, label: Label) -> None:
        with self.device.current():
            _strided.queue_strided_copy(self._launch_context(label), work, label)

    def elementwise_strided(self, work: StridedElementwise, label: Label) -> None:
        with self.device.current():
            _strided.queue_strided_elementwise(self._launch_context(label), work, label)

    def matmul(self, work: Matmul, label: Label) -> None:
        with self.device.current():
            _operators.queue_matmul(self._launch_context(label), work)

    def launch_native(self, function: Callable[[int], object], label: Label) -> None:
        with self.device.current():
            self._launch_context(label).begin_tasks(1)
            function(self.native_handle)
