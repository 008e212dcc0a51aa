"""How ranks find each other. Internal."""

from npurt.bootstrap._frame import MAX_BYTES, seal, unseal
from npurt.bootstrap._launchers import GRACE, LAUNCHER_VARIABLE, Launch, find_launch

__all__ = ["GRACE", "LAUNCHER_VARIABLE", "MAX_BYTES", "Launch", "find_launch", "seal", "unseal"]
