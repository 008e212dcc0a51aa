"""What `torch.npu.npurt()` returns: the few raw calls of the vendor's runtime that torch_npu lets programs make."""

from __future__ import annotations

import ctypes

from npurt.pytorch import current, find_stream, get_stream, new_private_stream
from torch_npu._refusal import refused_function

_SUCCESS = 0


def npuStreamCreate(address: int) -> int:
    """Make a stream outside the pool, and store its handle in the pointer at `address`."""
    if not isinstance(address, int) or address <= 0:
        raise ValueError(f"npuStreamCreate needs ctypes.addressof() of a c_void_p, not {address!r}")
    ctypes.c_void_p.from_address(address).value = new_private_stream(current.device)[1].handle
    return _SUCCESS


def npuStreamDestroy(handle: int) -> int:
    stream = get_stream(*find_stream(handle))
    if not stream.is_external:
        raise ValueError(f"stream {handle:#x} belongs to torch; destroy only what npuStreamCreate made")
    stream.stream.close()
    return _SUCCESS


npuHostRegister = refused_function("npuHostRegister", "allocate with pin_memory=True")
npuHostUnregister = refused_function("npuHostUnregister", "allocate with pin_memory=True")
