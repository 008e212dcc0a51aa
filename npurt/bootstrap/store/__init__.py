"""Moving rank 0's bytes to the other ranks. Internal."""

from npurt.bootstrap.store._choice import choose_store
from npurt.bootstrap.store._store import FAILED, LAUNCHER_REQUEST, OK, TIMED_OUT, Store

__all__ = ["FAILED", "LAUNCHER_REQUEST", "OK", "TIMED_OUT", "Store", "choose_store"]
