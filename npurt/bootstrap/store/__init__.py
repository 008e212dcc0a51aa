"""Moving rank 0's bytes to the other ranks. Internal."""

from npurt.bootstrap.store._choice import choose_carrier
from npurt.bootstrap.store._meeting import DELIVERED, DESERTED, LAUNCHER_REQUEST, TIMED_OUT, Meeting

__all__ = ["DELIVERED", "DESERTED", "LAUNCHER_REQUEST", "TIMED_OUT", "Meeting", "choose_carrier"]
