"""HCCL's options: its environment variables, and an `HcclCommConfig`, whose initialiser no library exports."""

from __future__ import annotations

import math
import os
import struct
from typing import Any

from npurt.config import DEFAULT_TIMEOUT
from npurt.driver import Membership
from npurt_acl._session import Session

_UNSET = 0xFFFFFFFF  # zero would be a value, and not "follow the environment"
_ALLOCATION = 4096  # Ascend 950 reads fields beyond the declared size
_BASIC, _WITH_TIMEOUT = (300, 5), (2104, 8)  # the struct's size and version
_TIMEOUT_FEATURE = 8
_MARGIN_SECONDS = 30
"""How much longer HCCL waits on the device than npurt does, so that npurt's timeout comes first."""
_CONNECT_RANGE = (120, 7200)
_EXEC_DEFAULT, _EXEC_LIMIT = 1836, 17340  # the limit is that of 910 and 310P


def extend_time_limits(timeout: float) -> None:
    """Let HCCL wait for a peer as long as npurt does, unless the user has set its limits. It reads them only once."""
    shortest, longest = _CONNECT_RANGE
    os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(math.ceil(min(max(timeout, shortest), longest))))
    if timeout + _MARGIN_SECONDS > _EXEC_DEFAULT:  # CANN 8.1 and Ascend 950 take no timeout from the config
        os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(math.ceil(min(timeout + _MARGIN_SECONDS, _EXEC_LIMIT))))


def build_config(acl: Session, member: Membership) -> Any | None:
    """Return a buffer that holds the config, or `None` if there is no option to pass."""
    has_timeout = (
        member.timeout != DEFAULT_TIMEOUT
        and acl.has("HcclGetCommConfigCapability")
        and acl.function("HcclGetCommConfigCapability")() > _TIMEOUT_FEATURE
    )
    if not (has_timeout or member.buffer_size_mb or member.name):
        return None
    buffer = acl.ffi.new("char[]", _ALLOCATION)
    size, version = _WITH_TIMEOUT if has_timeout else _BASIC
    struct.pack_into("=QII", acl.ffi.buffer(buffer), 0, size, acl.c.HCCL_COMM_CONFIG_MAGIC_WORD, version)
    config = acl.ffi.cast("HcclCommConfig *", buffer)
    config.hcclBufferSize = member.buffer_size_mb or _UNSET
    config.hcclCommName = (member.name or "").encode()
    config.hcclDeterministic = config.hcclRdmaTrafficClass = config.hcclRdmaServiceLevel = _UNSET
    config.hcclQos = config.hcclChannelSqDepth = _UNSET
    config.hcclSymWinMaxMemSizePerRank = 16
    config.hcclExecTimeOut = -1
    if has_timeout:
        seconds = member.timeout + _MARGIN_SECONDS
        config.hcclExecTimeOut = math.ceil(seconds) if seconds < 2**31 - 1 else 0  # 0 means no timeout
    return buffer
