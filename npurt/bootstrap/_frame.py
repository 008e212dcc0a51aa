"""Giving bytes one fixed size."""

MAX_NBYTES = 8192


def pad(data: bytes) -> bytes:
    """Give a root info's bytes, or none, one fixed size, as a collective needs."""
    return len(data).to_bytes(8, "little") + data.ljust(MAX_NBYTES)


def unpad(frame: bytes) -> bytes:
    return frame[8 : 8 + int.from_bytes(frame[:8], "little")]
