"""Turning torch's PrivateUse1 device into the simulated NPU, for the rest of the process."""

from __future__ import annotations

import os
from types import ModuleType

import torch

from npurt.engine import after_exit, skip_folders, wording
from npurt.pytorch._autocast import register_autocast
from npurt.pytorch._exit import finish
from npurt.pytorch._graph import patch_accelerator_graph
from npurt.pytorch._guard import install_guard
from npurt.pytorch._patches import apply_patches
from npurt.pytorch._pinned import register_pinned_memory
from npurt.pytorch._registration import register_kernels


def install(device_module: ModuleType) -> None:
    """Register the device, with `device_module` as `torch.npu`. It starts no device and reads no setting."""
    skip_folders(os.path.dirname(torch.__file__), os.path.dirname(__file__))
    wording.array = "tensor"
    wording.wait_for_stream = "stream.wait_stream(other_stream) or stream.wait_event(event)"
    wording.wait_on_host = "stream.synchronize(), event.synchronize() or torch.npu.synchronize()"
    wording.capture_the_call = "make it on the capturing stream"
    wording.fill_an_array = "copy_()"
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    install_guard()
    register_kernels()
    register_autocast()
    patch_accelerator_graph()
    register_pinned_memory()
    apply_patches()
    after_exit.append(finish)
