"""The parts of a communicator that are the same on every transport.

`CpuComm` queues operations on streams, and checks that the ranks' calls match before any data moves. It exchanges
control messages through an `Endpoint`, which turns every wait that cannot succeed into an error. A transport
supplies the `Mailbox` under the endpoint, and a subclass of `CpuComm` that moves the data.
"""

from npurt_cpu.comm._deadlock import MAX_GRAPH_BYTES, DeadlockDetector
from npurt_cpu.comm._endpoint import CHECK_INTERVAL_SECONDS, Endpoint
from npurt_cpu.comm._exit_reason import ExitReason
from npurt_cpu.comm._layout import REDUCTIONS, buffer_sizes, incoming_parts
from npurt_cpu.comm._mailbox import Mailbox, Message, PeerGraph
from npurt_cpu.comm._membership import USED_UP, JoinRequest, JoinTable, RootPayload, raise_if_refused, refusal
from npurt_cpu.comm._mismatch import Header
from npurt_cpu.comm._only_rank import OnlyRankComm
from npurt_cpu.comm._protocol import CpuComm
from npurt_cpu.comm._reduce import Vector, reduce_into
from npurt_cpu.comm._window import CpuWindow
from npurt_cpu.comm._wire import MAX_MESSAGE, MAX_RANKS, decode, encode, has_form, new_encoder

__all__ = [
    "CHECK_INTERVAL_SECONDS",
    "MAX_GRAPH_BYTES",
    "MAX_MESSAGE",
    "MAX_RANKS",
    "REDUCTIONS",
    "USED_UP",
    "CpuComm",
    "CpuWindow",
    "DeadlockDetector",
    "Endpoint",
    "ExitReason",
    "Header",
    "JoinRequest",
    "JoinTable",
    "Mailbox",
    "Message",
    "OnlyRankComm",
    "PeerGraph",
    "RootPayload",
    "Vector",
    "buffer_sizes",
    "decode",
    "encode",
    "has_form",
    "incoming_parts",
    "new_encoder",
    "raise_if_refused",
    "reduce_into",
    "refusal",
]
