"""Whole models train to the CPU's losses, give their memory back, and cannot queue work without bound."""

import copy
import gc
import sys
import threading

import pytest
import torch
from torch import nn

import npurt
from npurt.pytorch import get_stream
from npurt.testing import hold


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(6, 5, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layers(x)[0][:, -1]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 16), nn.Linear(16, 10)
        self.head.weight = self.embedding.weight
        self.body = nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True)

    def forward(self, tokens):
        x = self.embedding(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], device=tokens.device)
        return self.head(self.body(x, x, tgt_mask=mask))[:, -1]


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 10)), torch.randn(8, 6)


def convolutional():
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(36, 10)), torch.randn(8, 3, 8, 8)


MODELS = {
    "mlp": mlp,
    "convolutional": convolutional,
    "transformer": lambda: (Transformer(), torch.randint(10, (8, 5))),
    "lstm": lambda: (Recurrent(nn.LSTM), torch.randn(8, 3, 6)),
    "gru": lambda: (Recurrent(nn.GRU), torch.randn(8, 3, 6)),
}


def train(device, model, x, optimizer_class, **options):
    """Return the losses of a few steps and of an evaluation, with the final state."""
    model, x, labels = copy.deepcopy(model).to(device), x.to(device), torch.arange(len(x), device=device)
    optimizer, losses = optimizer_class(model.parameters(), lr=0.02, **options), []
    for _ in range(4):
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    with torch.inference_mode():
        losses.append(nn.functional.cross_entropy(model.eval()(x), labels))
    return torch.stack(losses).cpu(), {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_model_trains_to_the_cpu_s_losses_and_frees_its_memory(make, _no_collector):
    model, x = make()
    expected = train("cpu", model, x, torch.optim.SGD, momentum=0.9)
    torch.testing.assert_close(train("npu", model, x, torch.optim.SGD, momentum=0.9), expected)
    assert expected[0][3] < expected[0][0]
    assert torch.npu.memory_allocated() == 0 < torch.npu.max_memory_allocated()


@pytest.mark.parametrize(
    ("name", "path"),
    [(name, "foreach") for name in ("SGD", "AdamW", "Adagrad", "RMSprop", "NAdam", "Adafactor")]
    + [(name, "fused") for name in ("SGD", "Adam", "AdamW", "Adagrad")],
)
def test_an_optimizer_s_fast_path_agrees_with_the_cpu(name, path):
    arguments = *mlp(), getattr(torch.optim, name)
    torch.testing.assert_close(train("npu", *arguments, **{path: True}), train("cpu", *arguments, **{path: True}))


@pytest.mark.filterwarnings("ignore:PyTorch is not compiled with NCCL")
@pytest.mark.parametrize("devices", [[0], [0, 1, 2], None])
def test_data_parallel_trains_to_the_cpu_s_losses(devices):
    model, x = mlp()
    result, (losses, _) = model(x[:5]), train("cpu", model, x, torch.optim.SGD)
    parallel = nn.DataParallel(model.npu(), devices)
    torch.testing.assert_close(parallel(x[:5]).cpu(), result)  # from the host, and too short for every device
    torch.testing.assert_close(train("npu", parallel, x, torch.optim.SGD)[0], losses)


@pytest.mark.parametrize("options", [{}, {"mode": "max-autotune", "fullgraph": True}, {"backend": "npu"}])
def test_a_compiled_model_runs_eagerly_with_a_warning(options):
    model, x = mlp()
    expected = model(x)
    with pytest.warns(npurt.ConfigWarning, match="runs eagerly"):
        compiled, doubled = torch.compile(model.npu(), **options), torch.compile(**options)(lambda x: 2 * x)
    torch.testing.assert_close(doubled(compiled(x.npu())).cpu(), 2 * expected)
    assert list(compiled.state_dict()) == [f"_orig_mod.{name}" for name in model.state_dict()]


def test_a_compiler_of_the_user_s_own_gets_the_graph():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(torch.ones(1, device="npu")).item() == 2 and len(graphs) == 1


@torch.no_grad()
def test_an_encoder_evaluates_a_padded_batch():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval(), torch.randn(2, 3, 8)
    is_padding = torch.tensor([[False, False, True], [False, False, False]])
    expected = model(x, src_key_padding_mask=is_padding)
    on_npu = nn.TransformerEncoder(layer, 1).eval().npu()
    torch.testing.assert_close(on_npu(x.npu(), src_key_padding_mask=is_padding.npu()).cpu(), expected)


def test_the_host_waits_when_it_is_far_ahead_of_a_stream():
    x, queued, total = torch.zeros(1, device="npu"), [], 3000
    stream, is_waiting = get_stream(0), threading.Event()

    def note_wait(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "synchronize":
            is_waiting.set()

    def run_ahead():
        sys.setprofile(note_wait)
        for _ in range(total):
            queued.append(x.add_(1))

    thread = threading.Thread(target=run_ahead)
    with hold(stream.stream):
        thread.start()
        assert is_waiting.wait(60)
        assert 1000 < len(queued) <= 2048 and thread.is_alive()
    thread.join()
    assert x.item() == total
