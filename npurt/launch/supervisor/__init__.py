"""The supervisor of `npurt run`. Internal."""

from npurt.launch.supervisor._job import Job

__all__ = ["Job"]
