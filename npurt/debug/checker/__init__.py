"""The race checker. Internal: `NPURT_CHECK` turns it on and off."""

from npurt.debug.checker._checker import Checker
from npurt.debug.checker._suppress import suppress

__all__ = ["Checker", "suppress"]
