"""What a PyTorch user guesses fails with a pointer to npurt's own name."""

import inspect

import pytest

import npurt
from npurt import _guesses, ops
from support import assert_names, need_module


@pytest.mark.parametrize(
    ("guess", "kind", "text"),
    [
        (lambda x: npurt.zeros, AttributeError, "npurt.Device(index).zeros()"),
        (lambda x: npurt.max_memory_allocated, AttributeError, "allocated_bytes.all.peak"),
        (lambda x: ops.mul, AttributeError, "npurt.ops.multiply"),
        (lambda x: x.device.zeros_like, AttributeError, "device.zeros(x.shape, x.dtype)"),
        (lambda x: x.device.default_stream.wait_stream, AttributeError, "stream.wait("),
        (lambda x: npurt.Event().record, AttributeError, "stream.record(event)"),
        (lambda x: x.transpose, AttributeError, "x.permute("),
        (lambda x: x.clone, AttributeError, "x.copy()"),
        (lambda x: x.argmax, AttributeError, "numpy()"),
        (lambda x: npurt.empty_pinned(1).numpy, AttributeError, "host_view()"),
        (lambda x: x.view(4, -1), TypeError, "reshape"),
        (lambda x: x.view(-1), TypeError, "reshape"),
        (lambda x: x.view((4, -1)), TypeError, "reshape"),
        (lambda x: x.copy_from(x, non_blocking=True), TypeError, "never blocks"),
        (lambda x: npurt.Stream(x.device), TypeError, "create_stream()"),
        (lambda x: npurt.Event(enable_timing=True), TypeError, "Event(timing=True)"),
        (lambda x: x.device.create_stream(priority=-1), TypeError, "no priorities"),
        (lambda x: x.device.zeros(2, 3, 4), TypeError, "one tuple"),
        (lambda x: ops.cast(x, "int32", out=x), TypeError, "out.copy_from("),
    ],
)
def test_a_guess_gets_a_pointer(device, guess, kind, text):
    with pytest.raises(kind) as caught:
        guess(device.zeros(4))
    assert_names(caught.value, text)


def test_a_guess_about_communication_gets_a_pointer(device):
    with npurt.Communicator(npurt.RootInfo.create(), rank=0, size=1, device=device) as comm:
        assert not hasattr(comm, "get_world_size")
        with pytest.raises(TypeError, match=r"async_op.*stream="):
            comm.all_reduce(device.zeros(1), async_op=True)
        with pytest.raises(TypeError, match="use root="):
            comm.broadcast(device.zeros(1), src=0)


def test_a_torch_dtype_gets_its_name(device):
    need_module("torch")
    import torch

    with pytest.raises(TypeError, match="write 'bfloat16'"):
        device.empty(1, torch.bfloat16)


@pytest.mark.parametrize("owner", _guesses._GUESSES)
def test_no_guess_in_the_table_is_right(owner):
    target = npurt if owner == "npurt" else getattr(npurt, owner)
    for guess in _guesses._by_guess(owner):
        name, _, keyword = guess.rstrip(")").partition("(")
        assert _guesses.advice(owner, guess)
        assert (
            keyword not in inspect.signature(getattr(target, name)).parameters if keyword else name not in dir(target)
        )
