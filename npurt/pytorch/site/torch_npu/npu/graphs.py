"""Capturing and replaying graphs."""

from __future__ import annotations

from types import FunctionType, ModuleType, TracebackType
from typing import Any

import torch

from npurt.pytorch import Graph, graph_pool_handle, prepare_for_capture
from torch_npu._refusal import refused_class, refused_function
from torch_npu.npu.streams import Stream, StreamContext

__all__ = [
    "ExternalEvent",
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "make_graphed_callables",
]

_CAPTURE_AGAIN = "a captured graph cannot be changed here, so copy new values into its inputs, or capture it again"
graph_task_group_begin = refused_function("torch.npu.graph_task_group_begin", _CAPTURE_AGAIN)
graph_task_group_end = refused_function("torch.npu.graph_task_group_end", _CAPTURE_AGAIN)
graph_task_update_begin = refused_function("torch.npu.graph_task_update_begin", _CAPTURE_AGAIN)
graph_task_update_end = refused_function("torch.npu.graph_task_update_end", _CAPTURE_AGAIN)
ExternalEvent = refused_class("torch.npu.ExternalEvent", "wait for outside work before each replay, with wait_stream")


class NPUGraph(Graph):
    """Work that is captured once, usually by `with torch.npu.graph(...)`, and replayed many times."""

    update = refused_function("NPUGraph.update", _CAPTURE_AGAIN)


class graph:
    """A context manager that waits for the device, and then captures its block on `stream`, or on one of its own."""

    default_capture_stream: Stream | None = None

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: tuple[int, int] | None = None,
        stream: Any = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        if not isinstance(npu_graph, NPUGraph):
            raise TypeError(f"torch.npu.graph needs a torch.npu.NPUGraph(), but got {npu_graph!r}")
        if auto_dispatch_capture:
            raise NotImplementedError(f"auto_dispatch_capture is not in npurt's simulator; {_CAPTURE_AGAIN}")
        if stream is None:
            stream = graph.default_capture_stream
            if stream is None or stream.device_index != torch.npu.current_device():
                stream = graph.default_capture_stream = Stream()
        self.npu_graph = npu_graph
        self.pool = pool
        self.capture_stream = stream
        self.capture_error_mode = capture_error_mode
        self._on_stream = StreamContext(stream)

    def __enter__(self) -> None:
        prepare_for_capture()
        self._on_stream.__enter__()
        try:
            self.npu_graph.capture_begin(self.pool, self.capture_error_mode)
        except BaseException:
            self._on_stream.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self.npu_graph._end_block(error)
        finally:
            self._on_stream.__exit__(None, None, None)


def _as_cuda_graph(*args: Any, enable_annotations: bool = False, **kwargs: Any) -> graph:
    """Take the arguments of `torch.cuda.graph`. Its annotations are for CUDA's profiler alone."""
    return graph(*args, **kwargs)


def make_graphed_callables(callables: Any, sample_args: Any, *args: Any, **kwargs: Any) -> Any:
    """Return modules or functions whose forward and backward passes are replays of graphs.

    torch's function for CUDA has nothing of CUDA but names, so it runs here with those bound to `torch.npu`. It warms
    up on uninitialized gradients, which would draw a warning, so it gets zeros.
    """
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables does not support autocast's caching; pass cache_enabled=False")
    with_npu, npu = ModuleType("torch"), ModuleType("torch.cuda")
    vars(npu).update(vars(torch.npu), CUDAGraph=NPUGraph, graph=_as_cuda_graph)
    vars(with_npu).update(vars(torch), cuda=npu, empty_like=torch.zeros_like)
    native = torch.cuda.graphs.make_graphed_callables
    names = native.__globals__ | {"torch": with_npu, "graph_pool_handle": graph_pool_handle}
    function = FunctionType(native.__code__, names, argdefs=native.__defaults__)
    function.__kwdefaults__ = native.__kwdefaults__
    return function(callables, sample_args, *args, **kwargs)
