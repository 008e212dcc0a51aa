"""Stores, which send a few bytes from rank 0 to the other ranks before a communicator exists. Internal.

This is a subpackage because it loads `socket`, which `import npurt` must not do.
"""

from npurt.bootstrap.store._choice import choose_store
from npurt.bootstrap.store._launcher import LauncherStoreServer
from npurt.bootstrap.store._store import Store

__all__ = ["LauncherStoreServer", "Store", "choose_store"]
