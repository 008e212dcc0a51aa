"""The thread behind a root info, on either transport."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod

from npurt_cpu.comm import RootPayload

NEEDS_MPI = (
    'across hosts the cpu driver runs on MPI: install it with `pip install ".[mpi]"` in npurt\'s folder, start '
    "the ranks with mpiexec, and use Communicator.from_env() or NPURT_CPU_TRANSPORT=mpi"
)


class RendezvousServer(ABC):
    """Serves from when it is made until the ranks have met, or until it is closed."""

    def __init__(self, root: RootPayload) -> None:
        self.root = root
        self._thread = threading.Thread(target=self._serve, name="npurt root info", daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def close(self) -> None:
        """Stop serving. Introductions that have begun are finished first."""
        self._interrupt()
        self._thread.join()

    @abstractmethod
    def _serve(self) -> None: ...

    @abstractmethod
    def _interrupt(self) -> None: ...
