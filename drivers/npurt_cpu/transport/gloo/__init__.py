"""The `gloo` transport, for several hosts without MPI. Importing this package imports torch.

Gloo moves all data. Control messages have TCP connections of their own, because a Gloo receive can be neither polled
nor cancelled, and a Gloo connection that closes cannot say why.
"""

from npurt_cpu.transport.gloo._transport import GlooTransport

__all__ = ["GlooTransport"]
