"""Code that drivers and the runtime share. It is internal, and not part of the driver interface."""

from npurt.driver.support._accept_loop import AcceptLoop, Request
from npurt.driver.support._frames import FrameReader, frame

__all__ = ["AcceptLoop", "FrameReader", "Request", "frame"]
