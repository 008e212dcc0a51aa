"""What a dry run tells of a job's memory. Internal."""

from npurt.debug.sizing._report import MemoryReport

__all__ = ["MemoryReport"]
