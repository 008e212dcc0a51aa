"""Starting the ranks of a job: `spawn`, and the supervisor of `npurt run` in the subpackage `supervisor`. Internal."""

from npurt.launch._spawn import spawn

__all__ = ["spawn"]
