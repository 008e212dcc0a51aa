"""The `direct` transport, for one host: ranks meet on a Unix socket and read each other's memory in place."""

from npurt_cpu.transport.local._transport import LocalTransport

__all__ = ["LocalTransport"]
