"""What a communicator does on every transport."""

from npurt_cpu.comm._deadlock import Detector
from npurt_cpu.comm._ending import Ending
from npurt_cpu.comm._endpoint import Endpoint
from npurt_cpu.comm._layout import buffer_sizes, incoming_parts
from npurt_cpu.comm._mailbox import Mailbox, Message
from npurt_cpu.comm._protocol import SHARED_COPY_BYTES, CpuComm
from npurt_cpu.comm._reduce import Vector, reduce_into
from npurt_cpu.comm._roster import USED_UP, Hello, Root, Roster, raise_if_refused, refusal
from npurt_cpu.comm._window import CpuWindow
from npurt_cpu.comm._wire import MAX_MESSAGE, MAX_RANKS, decode, encode, new_encoder

__all__ = [
    "MAX_MESSAGE",
    "MAX_RANKS",
    "SHARED_COPY_BYTES",
    "USED_UP",
    "CpuComm",
    "CpuWindow",
    "Detector",
    "Ending",
    "Endpoint",
    "Hello",
    "Mailbox",
    "Message",
    "Root",
    "Roster",
    "Vector",
    "buffer_sizes",
    "decode",
    "encode",
    "incoming_parts",
    "new_encoder",
    "raise_if_refused",
    "reduce_into",
    "refusal",
]
