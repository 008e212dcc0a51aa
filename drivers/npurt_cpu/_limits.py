"""Telling which of the system's limits refused a call, and how to raise it."""

from __future__ import annotations

import errno

_ADVICE = {
    errno.EMFILE: "this process has used up its file descriptors: raise `ulimit -n`",
    errno.ENFILE: "the whole system has used up its open files: end other programs, or raise its limit",
    errno.ETOOMANYREFS: "too many descriptors are on their way between processes: raise `ulimit -n`",
    errno.ENOSPC: "the temporary folder is full: free some space, or set TMPDIR",
}


def explain(error: OSError) -> str:
    """Return the text of an error, with its cause and fix if the error number tells them."""
    advice = _ADVICE.get(error.errno or 0)
    return f"{error.strerror}; {advice}" if advice else str(error)
