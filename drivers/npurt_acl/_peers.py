"""Which copies between the devices of one process ACL can make directly."""

from __future__ import annotations

from npurt.driver import PeerCopy
from npurt_acl._copy import is_aligned
from npurt_acl._session import Session

_MAX_DIRECT_RUNS = 4096
"""Each run is a call. With more than this many, packing them is likely to repay the way through the host."""


def is_direct(acl: Session, work: PeerCopy) -> bool:
    """Return whether plain copies can do the work. No operator is known to reach another device's memory."""
    return (
        work.copy.run_count <= _MAX_DIRECT_RUNS
        and is_aligned(work.copy)
        and acl.connect(work.target_device, work.source_device)
        and acl.connect(work.source_device, work.target_device)
    )
