"""How ranks find each other. Internal."""

from npurt.bootstrap._frame import MAX_NBYTES, pad, unpad
from npurt.bootstrap._launchers import GRACE_SECONDS, LAUNCHER_VARIABLE, Launch, find_launch

__all__ = ["GRACE_SECONDS", "LAUNCHER_VARIABLE", "MAX_NBYTES", "Launch", "find_launch", "pad", "unpad"]
