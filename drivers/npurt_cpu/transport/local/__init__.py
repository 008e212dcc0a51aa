"""The transport within one host."""

from npurt_cpu.transport.local._direct import DirectComm
from npurt_cpu.transport.local._hub import Hub
from npurt_cpu.transport.local._join import Lobby

__all__ = ["DirectComm", "Hub", "Lobby"]
