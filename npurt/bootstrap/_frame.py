"""Fixed-size frames, for sending bytes through a collective, whose size every rank must know in advance."""

MAX_NBYTES = 8192
"""The most that a store or a frame carries, and so the size limit of a root info."""


def pad(data: bytes) -> bytes:
    """Return a frame that holds `data`: its length in 8 bytes, then the data, padded to `MAX_NBYTES`."""
    return len(data).to_bytes(8, "little") + data.ljust(MAX_NBYTES)


def unpad(frame: bytes) -> bytes:
    """Return the data of a frame that `pad` made."""
    return frame[8 : 8 + int.from_bytes(frame[:8], "little")]
