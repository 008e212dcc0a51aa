"""Captured graphs give what eager calls do, and their faults are reported at the user's lines."""

import copy

import pytest
import torch

import npurt
from support import assert_names, here


def capture(function, *args, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        result = function(*args)
    return graph, result


def make_model():
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 2)
    return torch.nn.Sequential(*layers).npu()


@pytest.fixture
def x():
    return torch.ones(2, device="npu")


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
        lambda parameters: torch.optim.AdamW(parameters, 0.1, capturable=True),
    ],
)
def test_a_captured_training_step_with_dropout_trains_as_an_eager_one(main, side, make_optimizer):
    def train(is_captured):
        torch.manual_seed(0)
        model, batches = make_model(), torch.randn(4, 8, 4).npu()
        optimizer, batch = make_optimizer(model.parameters()), batches[0].clone()

        def step():
            optimizer.zero_grad()
            with torch.autocast("npu", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(batch), (batch[:, 0] > 0).long())
            loss.backward()
            optimizer.step()
            return loss.detach()

        side.wait_stream(main)
        with torch.npu.stream(side):
            step()
        main.wait_stream(side)
        graph, loss = capture(step) if is_captured else (None, None)
        losses = []
        for each in batches[1:]:
            batch.copy_(each)
            loss = (graph.replay() or loss) if is_captured else step()
            losses.append(loss.clone())
        return [each.tolist() for each in (*losses, *model.state_dict().values())]

    assert train(True) == train(False)


def test_a_result_has_no_values_until_the_first_replay(x):
    graph, y = capture(torch.neg, x)
    assert y.cpu().isnan().all()
    graph.replay()
    assert y.tolist() == [-1, -1]


def test_an_optimizer_that_counts_on_the_host_draws_a_warning(x):
    x.grad, optimizer = x.clone(), torch.optim.Adam([x])
    optimizer.step()
    with pytest.warns(RuntimeWarning, match="capturable=True") as caught:
        capture(optimizer.step)
    assert caught[0].filename == __file__


def test_a_graph_may_use_what_another_allocated_after_its_tensor_is_gone(x):
    first, doubled = capture(torch.mul, x, 2)
    second, y = capture(torch.add, doubled, 1, pool=first.pool())
    del doubled
    x.fill_(5)
    first.replay()
    second.replay()
    assert y.tolist() == [11, 11]
    first.reset()
    second.reset()
    del y
    torch.npu.synchronize()
    assert torch.npu.memory_allocated() == 512


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")  # torch's own function keeps those nodes alive
def test_graphed_callables_give_the_same_gradients():
    model = make_model().eval()
    graphed = torch.npu.make_graphed_callables(copy.deepcopy(model), (torch.zeros(8, 4, device="npu"),))
    for batch in torch.randn(2, 8, 4).npu():
        for each in (model, graphed):
            each.zero_grad()
            each(batch).pow(2).sum().backward()
        assert [p.grad.tolist() for p in graphed.parameters()] == [p.grad.tolist() for p in model.parameters()]


def test_an_accelerator_graph_updates_a_cache_at_each_replays_index(x):
    cache, index = torch.zeros(3, 2, device="npu"), torch.zeros(1, dtype=torch.int64, device="npu")
    graph = torch.accelerator.Graph()
    with torch.Stream(), graph:
        assert torch.accelerator.current_stream().is_capturing()
        cache[index] = x
        index += 2
    graph.replay()
    graph.replay()
    assert cache.tolist() == [[1, 1], [0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("mistake", "line", "part"),
    [
        (lambda x: x.sum().item(), here(), "only being recorded"),
        (lambda x: x.cpu(), here(), "blocking copy"),
        (lambda x: x[x > 0], here(), "only being recorded"),
        (lambda x: torch.tensor([1.0], device="npu"), here(), "blocking copy"),
        (lambda x: torch.npu.synchronize(), here(), "synchronize"),
        (lambda x: torch.npu.current_stream().record_event().synchronize(), here(), "only inside the graph"),
        (lambda x: torch.npu.current_stream().wait_stream(torch.npu.default_stream()), here(), "outside it"),
        (lambda x: capture(torch.neg, x), here(), "during the capture"),
    ],
)
def test_a_host_wait_or_outside_work_ends_the_capture_and_leaves_the_streams_usable(main, x, mistake, line, part):
    graph = torch.npu.NPUGraph()
    with pytest.raises(npurt.CaptureError) as caught, torch.npu.graph(graph):
        mistake(x)
    assert_names(caught.value, line, part)
    assert torch.npu.current_stream() == main
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()
    with torch.npu.graph(graph):
        x += 1
    graph.replay()
    assert x.tolist() == [2, 2]


def test_a_stream_that_does_not_join_back(side, x):
    with pytest.raises(npurt.CaptureError) as caught, torch.npu.graph(torch.npu.NPUGraph()):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            x.neg_()
    assert_names(caught.value, f"neg_ at {here(-1)}", "wait_stream")


def test_a_replay_over_a_rebound_input():
    x, allocated = torch.ones(2, device="npu"), here()
    graph, _ = capture(torch.neg, x)
    x = torch.zeros(2, device="npu")
    with pytest.raises(npurt.CaptureError) as caught:
        graph.replay()
    assert_names(caught.value, allocated, f"dropped at {here(-3)}", here(-1), "tensor", "copy_()")


def test_a_replay_that_races_with_the_filling_of_its_input(side, x):
    graph, _ = capture(torch.neg, x)
    x.fill_(2)
    with pytest.raises(npurt.RaceError) as caught, torch.npu.stream(side):
        graph.replay()
    assert_names(caught.value, here(-3), here(-1), "wait_stream")


@pytest.mark.parametrize(
    ("call", "error", "part"),
    [
        (lambda: torch.npu.NPUGraph().capture_begin(), RuntimeError, "non-default stream"),
        (lambda: torch.npu.NPUGraph().capture_end(), RuntimeError, "before capture_begin"),
        (lambda: capture(int)[0].capture_begin(), RuntimeError, "already owns"),
        (lambda: capture(int, pool=3), TypeError, "graph_pool_handle"),
        (lambda: capture(int, capture_error_mode="lax"), RuntimeError, "'lax'"),
        (lambda: capture(int, auto_dispatch_capture=True), NotImplementedError, "capture it again"),
        (lambda: torch.npu.graph_task_group_begin(None), NotImplementedError, "graph_task_group_begin"),
        (lambda: torch.npu.ExternalEvent(), NotImplementedError, "ExternalEvent"),
    ],
)
def test_what_is_refused(main, call, error, part):
    with pytest.raises(error, match=part):
        call()
    assert torch.npu.current_stream() == main
