"""`torch_npu._afd` and `torch_npu.testing`."""

import unittest

import numpy as np
import pytest
import torch

import npurt
import torch_npu
from support import error_of
from torch_npu.testing import common_distributed, common_utils, testcase

SHAPE = (2, 2, 4, 3, 5, 512, 512)


def holder_over(window, mode):
    torch.npu.synchronize()
    name = "attention_window" if mode else "ffn_window"
    return torch_npu._afd.create_schedule_context_holder(
        mode, *SHAPE, **{name: window.data_ptr(), f"{name}_size": window.nbytes}
    )


@pytest.mark.parametrize("mode", [0, 1])
def test_a_context_is_a_live_tensor_on_the_windows_device(mode):
    window = torch.ones(1 << 16, dtype=torch.int8).npu(1)
    holder = holder_over(window, mode)
    context = holder.get_schedule_context_tensor()
    assert (context.device, context.dtype, context.shape) == (window.device, torch.int8, (1024,))
    before = context.cpu()
    assert tuple(before.view(torch.int32)[:3].tolist()) == SHAPE[:3] and window[0] == 0
    holder.stop_schedule()
    assert not torch.equal(before, context.cpu()) and "session_num" in holder.get_schedule_context_info()


def test_a_bad_context_is_a_runtime_error():
    with pytest.raises(RuntimeError, match="ffn_window=0"):
        torch_npu._afd.create_schedule_context_holder(0, *SHAPE)
    with pytest.raises(RuntimeError, match="int8 npu tensor"):
        torch_npu._afd.ffn_worker_scheduler_(torch.zeros(1024, dtype=torch.int8))


@pytest.mark.parametrize(("mode", "name"), [(0, "ffn_worker_scheduler"), (1, "attention_worker_scheduler")])
def test_the_schedulers_take_the_flags_on_the_current_stream(side, mode, name):
    window = torch.zeros(1 << 14, dtype=torch.int32, device="npu")
    holder = holder_over(window, mode)
    context = holder.get_schedule_context_tensor()
    window.fill_(1)
    scheduled = getattr(torch_npu._afd, name)(context)
    assert not torch.equal(scheduled, context) and window[0] == 0
    for target in (context.clone(), context):
        window.fill_(1)
        assert getattr(torch_npu._afd, f"{name}_")(target) is target
        with torch.npu.stream(side):
            assert type(error_of(target.cpu)) is npurt.RaceError
        assert torch.equal(target, scheduled)


def npu(*values, **options):
    return torch.tensor(values, device="npu", **options)


def test_assert_equal_compares_tensors_numbers_and_containers():
    case = testcase.TestCase()
    case.assertEqual({"a": [npu(1.0, np.nan), 2], "b": "text"}, {"b": "text", "a": (np.array([1, np.nan]), npu(2))})
    case.assertEqual(npu(1.0, 2.0), [1.05, 2], 0.1)
    case.assertEqual(npu(np.inf), npu(np.inf), allow_inf=True)
    for x, y in [
        (npu(1.0), npu(1.001)),
        (npu(1, 1), npu(1)),
        (npu(1, 1), 1),
        (2**60, 2**60 + 1),
        ([1], []),
        ("a", "b"),
    ]:
        case.assertNotEqual(x, y)
        with pytest.raises(AssertionError, match="mine"):
            case.assertEqual(x, y, "mine")
    with pytest.raises(AssertionError):
        case.assertNotEqual(npu(1), npu(1))
    with pytest.raises(AssertionError):
        case.assertEqual(npu(1), npu(1.0), exact_dtype=True)


def test_assert_rtol_equal_scales_with_the_values_and_the_dtype():
    case = testcase.TestCase()
    case.assertRtolEqual([npu(1e6), npu(1.0).half()], [np.float32([1e6 + 50]), npu(1.001).half()])
    for x, y in [(npu(1.0), npu(1.001)), (npu(1.0), npu(1.0).half()), (npu(1.0), npu(1.0, 1.0))]:
        with pytest.raises(AssertionError):
            case.assertRtolEqual(x, y)


def test_common_tensors_are_equal_and_on_the_test_device(monkeypatch):
    monkeypatch.setenv("SET_NPU_DEVICE", "1")
    on_host, on_device = common_utils.create_common_tensor([np.float16, -1, (2, 3)], 4, 5)
    assert on_device.device.index == 1 and on_host.dtype == torch.float16 and on_host.shape == (2, 3)
    assert torch.equal(on_host, on_device.cpu()) and 4 <= on_host.min() <= on_host.max() <= 5


def test_a_frozen_random_state_gives_the_same_numbers_again():
    with common_utils.freeze_rng_state():
        first = torch.rand(2, device="npu")
    assert torch.equal(first, torch.rand(2, device="npu"))


def test_a_test_is_skipped_for_too_few_devices_or_another_chip():
    for decorator in (common_distributed.skipIfUnsupportMultiNPU(8), common_utils.SupportedDevices(["Ascend910B"])):
        assert decorator(abs)(-1) == 1
    for decorator in (common_distributed.skipIfUnsupportMultiNPU(9), common_utils.SupportedDevices(["Ascend310P"])):
        with pytest.raises(unittest.SkipTest):
            decorator(abs)(-1)
