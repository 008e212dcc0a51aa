"""CUDA programs after `transfer_to_npu`. It cannot be undone, so these tests have a process to themselves."""

import io

import pytest
import torch

import npurt

FIRST = torch.device("npu", 0)


@pytest.fixture(autouse=True, scope="module")
def _transfer():
    from torch_npu.contrib import transfer_to_npu  # noqa: F401


def saved(tensor, tag=b"cpu"):
    file = io.BytesIO()
    torch.save(tensor, file, _use_new_zipfile_serialization=False)
    return io.BytesIO(file.getvalue().replace(b"X\3\0\0\0cpu", b"X%c\0\0\0%s" % (len(tag), tag)))


def in_block():
    with torch.device("cuda"):
        return torch.ones(2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).cuda("cuda:0", non_blocking=True),
        lambda: torch.ones(2).to("cuda", torch.float16),
        lambda: torch.ones(2).to(0),
        lambda: torch.ones(2).new_ones(2, device="cuda"),
        lambda: torch.tensor([1, 1], device=torch.device("cuda:0")),
        lambda: torch.ones_like(torch.empty(2), device="cuda"),
        lambda: torch.randint(1, 2, (2,), device="cuda", generator=torch.Generator("cuda")),
        lambda: torch.nn.LayerNorm(2).cuda().weight,
        lambda: torch.nn.LayerNorm(2).to(torch.device("cuda")).weight,
        lambda: torch.nn.LayerNorm(2, device="cuda").weight,
        lambda: torch.nn.LazyLinear(2).to("cuda")(torch.ones(1).cuda()) ** 0,
        lambda: torch.load(saved(torch.ones(2)), map_location="cuda"),
        lambda: torch.load(saved(torch.ones(2)), {"cpu": "cuda:0"}),
        lambda: torch.load(saved(torch.ones(2), b"cuda:0")),
        lambda: torch.load(saved(torch.ones(2), b"cuda:1"), {"cuda:1": "cuda:0"}),
        lambda: torch.nn.DataParallel(torch.nn.Linear(1, 1).cuda(), [0, 1])(torch.ones(2, 1))[:, 0] ** 0,
        in_block,
    ],
)
def test_each_way_of_naming_cuda_gives_an_npu_tensor(make):
    tensor = make()
    assert (tensor.device, tensor.is_cuda, tensor.tolist()) == (FIRST, True, [1, 1])


@pytest.mark.parametrize(
    ("autocast", "make_scaler"),
    [
        (lambda: torch.autocast("cuda"), lambda: torch.amp.GradScaler(init_scale=2.0)),
        (lambda: torch.amp.autocast(device_type="cuda"), lambda: torch.amp.GradScaler("cuda", 2.0)),
        (lambda: torch.cuda.amp.autocast(), lambda: torch.cuda.amp.GradScaler(2.0)),
    ],
)
def test_a_mixed_precision_step(autocast, make_scaler):
    torch.cuda.set_device("cuda:1")
    model, scaler = torch.nn.Linear(1, 1).cuda(), make_scaler()
    optimizer, before = torch.optim.AdamW(model.parameters(), 1, weight_decay=0), model.bias.item()
    with autocast():
        loss = model(torch.ones(1, device="cuda"))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert (loss.dtype, loss.device.index, scaler.get_scale()) == (torch.float16, 1, 2)
    assert model.bias.item() == pytest.approx(before - 1, abs=1e-4)


def test_cuda_streams_and_graphs_are_checked():
    assert torch.cuda.is_available() and torch.cuda.device_count() == npurt.device_count()
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
    graph.replay()
    with pytest.raises(npurt.RaceError), torch.cuda.stream(torch.cuda.Stream(torch.device("cuda"))):
        x.neg()
    torch.cuda.synchronize("cuda:0")
    assert x.tolist() == [2, 2] and torch.cuda.memory_allocated(torch.device("cuda")) == 512
