"""The log through which processes tell each other of their blocking calls."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

from npurt_cpu import _system
from npurt_cpu.comm._deadlock import GRAPH_FILE_END
from npurt_cpu.comm._wire import decode, encode
from npurt_cpu.comm.first_contact._graph import BlockingCall

_LENGTH = struct.Struct("<I")


class SharedLog:
    """Each process appends to its own wait-for graph file, behind the graph, and reads those of all its peers.

    A process writes before it reads, so whichever call of a cycle is written last sees all the others.
    """

    def __init__(self) -> None:
        self._files: dict[tuple[int, int], BinaryIO] = {}
        """By device and inode. They are kept open, since a cycle may run through ranks of a closed communicator."""
        self._offsets: dict[BinaryIO, int] = {}

    def follow(self, graph_file: BinaryIO) -> None:
        """Include a process's calls in `read_new`, if they are not included yet."""
        status = os.fstat(graph_file.fileno())
        if (identity := (status.st_dev, status.st_ino)) not in self._files:
            self._files[identity] = _system.adopt_file(os.dup(graph_file.fileno()))

    def append(self, own_file: BinaryIO, call: BlockingCall) -> None:
        self.follow(own_file)
        data, end = encode(call), max(os.fstat(own_file.fileno()).st_size, GRAPH_FILE_END)
        os.pwrite(own_file.fileno(), _LENGTH.pack(len(data)) + data, end)

    def read_new(self) -> Iterator[BlockingCall]:
        """Yield the calls that have been written in full since the last time."""
        for file in self._files.values():
            offset = self._offsets.get(file, GRAPH_FILE_END)
            while len(prefix := os.pread(file.fileno(), _LENGTH.size, offset)) == _LENGTH.size:
                (length,) = _LENGTH.unpack(prefix)
                if len(data := os.pread(file.fileno(), length, offset + _LENGTH.size)) < length:
                    break
                offset = self._offsets[file] = offset + _LENGTH.size + length
                yield BlockingCall(*decode(data))

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
