"""The names under which release 0.1.0 pickled these classes. Nothing else may use this module."""

from npurt.driver._interface import Capability, CopyKind, DeviceInfo, Elementwise

__all__ = ["Capability", "CopyKind", "DeviceInfo", "Elementwise"]
