"""The race checker. Internal: `NPURT_CHECK` turns it on and off."""

from npurt.debug.checker._checker import Checker
from npurt.debug.checker._suppress import is_suppressed, suppress

__all__ = ["Checker", "is_suppressed", "suppress"]
