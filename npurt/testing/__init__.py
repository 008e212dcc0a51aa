"""Help for testing programs that use npurt. It needs no test framework."""

from npurt.testing._fresh import fresh_runtime
from npurt.testing._hold import hold

__all__ = ["fresh_runtime", "hold"]
