"""Code that drivers and the runtime share. It is internal, and not part of the driver interface."""

from npurt.driver.support._accept_loop import AcceptLoop, Request
from npurt.driver.support._backlog import Backlog
from npurt.driver.support._call_thread import CallThread, PendingCall
from npurt.driver.support._event_pool import EventPool
from npurt.driver.support._frames import FrameReader, frame
from npurt.driver.support._layout import (
    STAGE_BYTES,
    common_divisor,
    gather,
    keep_axes,
    merge_blocks,
    packed_strides,
    scatter,
    stage_sized,
)
from npurt.driver.support._ledger import OperationLedger, QueuedOperation
from npurt.driver.support._libraries import VendorLibraries, split_search_path
from npurt.driver.support._polling import Watchdogs, poll
from npurt.driver.support._scratch import Scratch
from npurt.driver.support._staging import queue_staged

__all__ = [
    "STAGE_BYTES",
    "AcceptLoop",
    "Backlog",
    "CallThread",
    "EventPool",
    "FrameReader",
    "OperationLedger",
    "PendingCall",
    "QueuedOperation",
    "Request",
    "Scratch",
    "VendorLibraries",
    "Watchdogs",
    "common_divisor",
    "frame",
    "gather",
    "keep_axes",
    "merge_blocks",
    "packed_strides",
    "poll",
    "queue_staged",
    "scatter",
    "split_search_path",
    "stage_sized",
]
