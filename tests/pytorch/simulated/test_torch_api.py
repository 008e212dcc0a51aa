"""The functions and classes of `torch.npu` and `torch.accelerator`."""

import pytest
import torch

import npurt
import torch_npu

MIB = 1 << 20


@pytest.mark.parametrize(("chip", "name", "soc"), [("generic", "Ascend910B2", 221), ("a3", "Ascend910_9391", 250)])
def test_a_device_follows_the_simulators_settings(monkeypatch, chip, name, soc):
    monkeypatch.setenv("NPURT_CPU_CHIP", chip)
    monkeypatch.setenv("NPURT_CPU_MEMORY", "2GiB")
    properties = torch.npu.get_device_properties("npu:1")
    assert (properties.name, properties.total_memory) == (name, 2 << 30)
    assert (torch.npu.get_device_name(), torch.npu.get_soc_version()) == (name, soc)
    assert torch.npu.mem_get_info() == (2 << 30, 2 << 30)


def test_versions_of_the_toolkit_compare_as_numbers():
    is_at_least = torch.npu.utils._is_gte_cann_version
    assert is_at_least(torch.npu.utils.get_cann_version()) and is_at_least("8.3.RC1")
    assert not is_at_least("10.0.0")


def test_a_submodule_is_one_object_under_both_names():
    from torch.npu.streams import Stream

    assert Stream is torch_npu.npu.Stream


def test_an_option_that_would_change_the_kernels_warns():
    torch.npu.set_compile_mode(jit_compile=False)
    torch.npu.config.allow_internal_format = False
    with pytest.warns(npurt.ConfigWarning, match="matmul.allow_hf32 = True has no effect"):
        torch.npu.matmul.allow_hf32 = True
    assert torch.npu.matmul.allow_hf32


def test_statistics_follow_a_tensor():
    x = torch.empty(MIB - 8, device="npu:1")  # a block has 32 bytes of padding
    assert torch.npu.memory_allocated(1) == torch.npu.memory_stats_as_nested_dict(1)["active_bytes"]["all"]["current"]
    assert (torch.npu.memory_allocated(1), torch.npu.memory_reserved(1)) == (4 * MIB, 20 * MIB)
    assert [segment["device"] for segment in torch.npu.memory_snapshot()] == [1]
    assert "Largest holders" in torch.npu.memory_summary(1)
    assert "Largest holders" not in torch.npu.memory_summary(1, abbreviated=True)
    del x
    torch.npu.empty_cache()
    assert (torch.npu.memory_reserved(1), torch.npu.max_memory_allocated(1)) == (0, 4 * MIB)


def test_the_random_state_of_every_device_is_restored():
    torch.npu.seed_all()
    states = torch.npu.get_rng_state_all()
    first = torch.rand(4, device="npu:1").tolist()
    torch.npu.set_rng_state_all(states)
    assert torch.rand(4, device="npu:1").tolist() == first
