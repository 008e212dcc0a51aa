"""The default driver, which simulates devices with NumPy and is as strict as Ascend.

Select it with `NPURT_DRIVER=cpu`. A device's memory is a shared mapping (`memory`), and a stream is a thread with a
queue (`_stream`). Communicators match the ranks' calls in `comm`, and move their data through a `transport`.
"""

from npurt_cpu._driver import CpuDriver

__all__ = ["CpuDriver"]
