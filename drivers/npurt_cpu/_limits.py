"""Telling which of the system's limits refused a call, and how to raise it."""

from __future__ import annotations

import errno
import math
import resource

from npurt.config import format_size
from npurt_cpu import _system

_NEVER_OVERCOMMIT = 2
_SPARE_MAPPINGS = 8
"""Other threads may unmap a few ranges between a failure and the count."""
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


def explain_mapping(error: OSError, nbytes: int, *, is_shared: bool, other_fix: str) -> str:
    """Explain a failure to map `nbytes`. `other_fix` says how to need less, and is offered only where that helps."""
    if error.errno == errno.ENOMEM:
        count, mapped = _system.mapped_ranges()
        max_count = _system.kernel_setting("vm/max_map_count")
        if max_count is not None and count >= max_count - _SPARE_MAPPINGS:
            return (
                f"{error.strerror}; this process has the {max_count} mappings that the system allows: unmap files, "
                "or raise `sysctl vm.max_map_count`"
            )
        cause = _lack_of_space(nbytes, mapped, is_shared)
    elif error.errno == errno.EFBIG and (limit := soft_limit(resource.RLIMIT_FSIZE)) < math.inf:
        cause = f"it is kept in a sparse file, and `ulimit -f` is {format_size(int(limit))}: raise that"
    elif error.errno == errno.EFBIG:
        cause = "it is kept in a sparse file, which is too large for the temporary folder: set TMPDIR"
    elif error.errno == errno.EAGAIN:
        cause = "this process locks all its memory: do without mlockall(), or raise `ulimit -l`"
    else:
        return explain(error)
    return f"{error.strerror}; {cause}, or {other_fix}"


def soft_limit(kind: int) -> float:
    """Return a resource limit of this process, which may be infinite."""
    limit = resource.getrlimit(kind)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


def _lack_of_space(nbytes: int, mapped: int, is_shared: bool) -> str:
    """Return why there is no room for `nbytes` beside the `mapped` ones, which are 0 if that is unknown."""
    limit = soft_limit(resource.RLIMIT_AS)
    if limit < (mapped + nbytes if mapped else math.inf):
        in_use = f", of which {format_size(mapped)} is in use" if mapped else ""
        return f"`ulimit -v` is {format_size(int(limit))}{in_use}: raise that"
    if not is_shared:  # these two count no shared mapping until its pages are touched
        if (limit := soft_limit(resource.RLIMIT_DATA)) < mapped + nbytes:
            return f"`ulimit -d` is {format_size(int(limit))}: raise that"
        if _system.kernel_setting("vm/overcommit_memory") == _NEVER_OVERCOMMIT:
            return "the system does not overcommit memory: set `sysctl vm.overcommit_memory=0`"
    return "no free range of this process's addresses is that large: use fewer devices in one process"
