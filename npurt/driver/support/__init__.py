"""Code that drivers and the runtime share. It is internal, and not part of the driver interface."""

from npurt.driver.support._accept_loop import AcceptLoop, Request
from npurt.driver.support._backlog import Backlog
from npurt.driver.support._call_thread import CallThread, PendingCall
from npurt.driver.support._event_pool import EventPool
from npurt.driver.support._frames import FrameReader, frame
from npurt.driver.support._ledger import OperationLedger, QueuedOperation
from npurt.driver.support._libraries import VendorLibraries
from npurt.driver.support._polling import Watchdogs, poll
from npurt.driver.support._scratch import Scratch

__all__ = [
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
    "frame",
    "poll",
]
