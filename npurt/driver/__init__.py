"""The driver interface: what the runtime needs from a kind of device. `docs/writing-a-driver.md` has an example.

The docstrings here are the contract. Addresses, sizes, dtypes, labels and the driver's own handles cross the
interface; public objects do not. Validation, pooling and lifetimes are handled above it, so a driver may trust its
arguments.
"""

from npurt._public import publish as _publish
from npurt.driver._chips import CHIPS, Chip
from npurt.driver._comm import (
    Collective,
    DriverComm,
    DriverWindow,
    FlagWaitLabel,
    Membership,
    Transfer,
)
from npurt.driver._discovery import driver_names, load_driver, load_driver_class
from npurt.driver._dtypes import bfloat16, is_below, is_bfloat16, is_float8, is_half, widen, widen_scaled
from npurt.driver._group import Group, JoinLabel
from npurt.driver._host import (
    address_of,
    apply_elementwise,
    apply_matmul,
    apply_strided_copy,
    apply_strided_elementwise,
    host_bytes,
)
from npurt.driver._interface import (
    SEAM_VERSION,
    Capability,
    CopyKind,
    DeviceInfo,
    Driver,
    DriverEvent,
    DriverGraph,
    DriverStream,
    Elementwise,
    FailureHandler,
    GraphWork,
    Matmul,
    Matrices,
    VirtualMemory,
)
from npurt.driver._label import (
    CallStack,
    CommLabel,
    Label,
    Operand,
    ReplayLabel,
    Site,
    format_callers,
    format_ranks,
    format_site,
    join_names,
)
from npurt.driver._strided import PeerCopy, StridedCopy, StridedElementwise
from npurt.driver._thread import mark_driver_thread
from npurt.driver._warn import warn_at

__all__ = [
    "CHIPS",
    "SEAM_VERSION",
    "CallStack",
    "Capability",
    "Chip",
    "Collective",
    "CommLabel",
    "CopyKind",
    "DeviceInfo",
    "Driver",
    "DriverComm",
    "DriverEvent",
    "DriverGraph",
    "DriverStream",
    "DriverWindow",
    "Elementwise",
    "FailureHandler",
    "FlagWaitLabel",
    "GraphWork",
    "Group",
    "JoinLabel",
    "Label",
    "Matmul",
    "Matrices",
    "Membership",
    "Operand",
    "PeerCopy",
    "ReplayLabel",
    "Site",
    "StridedCopy",
    "StridedElementwise",
    "Transfer",
    "VirtualMemory",
    "address_of",
    "apply_elementwise",
    "apply_matmul",
    "apply_strided_copy",
    "apply_strided_elementwise",
    "bfloat16",
    "driver_names",
    "format_callers",
    "format_ranks",
    "format_site",
    "host_bytes",
    "is_below",
    "is_bfloat16",
    "is_float8",
    "is_half",
    "join_names",
    "load_driver",
    "load_driver_class",
    "mark_driver_thread",
    "warn_at",
    "widen",
    "widen_scaled",
]

_publish(__name__)
