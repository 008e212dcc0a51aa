"""The default driver: simulated devices on NumPy, as strict as Ascend. Select it with `NPURT_DRIVER=cpu`."""

from npurt_cpu._driver import CpuDriver

__all__ = ["CpuDriver"]
