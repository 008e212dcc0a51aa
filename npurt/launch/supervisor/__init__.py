"""The supervisor of `npurt run`, which starts a process for each rank and ends them all together. Internal.

This is a subpackage because it loads `socket` and `subprocess`, which `import npurt` must not do.
"""

from npurt.launch.supervisor._job import Job

__all__ = ["Job"]
