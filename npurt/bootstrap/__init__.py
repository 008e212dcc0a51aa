"""How the ranks of a job find each other. Internal.

`find_launch` reads the launcher's variables to learn which rank this process is. A store, from the subpackage
`store`, then sends rank 0's root info to the other ranks. This layer sees a root info only as bytes.
"""

from npurt.bootstrap._frame import MAX_NBYTES, pad, unpad
from npurt.bootstrap._launchers import GRACE_SECONDS, LAUNCHER_VARIABLE, Launch, find_launch

__all__ = ["GRACE_SECONDS", "LAUNCHER_VARIABLE", "MAX_NBYTES", "Launch", "find_launch", "pad", "unpad"]
