"""Starting the ranks of a job. Internal."""

from npurt.launch._spawn import spawn

__all__ = ["spawn"]
