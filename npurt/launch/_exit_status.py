"""Describing how a child process ended."""

import signal


def describe_exit(code: int) -> str:
    """Return a phrase to follow "rank N". A negative `code` is a signal, as in `subprocess` and `multiprocessing`."""
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
