"""Help for testing programs that use npurt. It needs no test framework."""

from npurt._public import publish as _publish
from npurt.testing._fresh import fresh_runtime
from npurt.testing._hold import hold

__all__ = ["fresh_runtime", "hold"]

_publish(__name__)
