"""Code that drivers and the runtime share. It is internal, and not part of the driver interface."""

from npurt.driver.support._accept_loop import AcceptLoop, Request

__all__ = ["AcceptLoop", "Request"]
