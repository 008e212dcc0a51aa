"""The checks of what kernels are passed and what they return. Internal: they are on whenever the race checker is."""

from npurt.debug.kernels._checker import KernelChecker

__all__ = ["KernelChecker"]
