"""Giving bytes one fixed size."""

MAX_BYTES = 8192


def seal(letter: bytes) -> bytes:
    """Give a root info's bytes, or none, one fixed size, as a collective needs."""
    return len(letter).to_bytes(8, "little") + letter.ljust(MAX_BYTES)


def unseal(envelope: bytes) -> bytes:
    return envelope[8 : 8 + int.from_bytes(envelope[:8], "little")]
