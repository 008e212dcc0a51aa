"""Devices, streams, events, arrays and kernels. Internal: users reach these through `npurt`."""
