"""torch's graphs, over the engine's capture."""

from __future__ import annotations

import itertools
import threading
import weakref
from contextlib import ExitStack
from types import TracebackType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from npurt.engine import Allocation, Operation, Owner, call_site, warn_at
from npurt.pytorch._launch import Launch
from npurt.pytorch._random import CapturedDraws, captured_draws
from npurt.pytorch._streams import TorchStream, current, get_stream
from npurt.runtime import Device, poison_now
from npurt.runtime import Graph as EngineGraph

PoolHandle = tuple[int, int]

_ERROR_MODES = ("global", "thread_local", "relaxed")
_pool_numbers = itertools.count(1)


class _Pool:
    """The memory of the graphs that were given one handle. Each still has blocks of its own, which is always safe."""

    def __init__(self) -> None:
        self.allocations: set[Allocation] = set()
        """Those of its finished captures that a later one could use."""
        self.used_by_others: set[Owner] = set()
        """What one graph allocated and another uses. It stays in place when its tensor goes, as on hardware."""

    def add(self, allocations: set[Allocation]) -> None:
        """Take in what a capture has allocated. Poison it, so that a result which no replay has computed shows."""
        for allocation in list(allocations):
            if allocation.is_live and allocation.device is not None and allocation.nbytes:
                self.allocations.add(allocation)
                if allocation.runtime.services.is_checked:
                    poison_now(allocation.address, allocation.nbytes)


_pools: weakref.WeakValueDictionary[PoolHandle, _Pool] = weakref.WeakValueDictionary()


def graph_pool_handle() -> PoolHandle:
    """Return a token by which several graphs can share their memory."""
    return 0, next(_pool_numbers)


def _warn_of_step_counts_on_the_host(optimizer: Any, args: object, kwargs: object) -> None:
    """torch makes this check for CUDA alone, but the results are just as wrong on an NPU."""
    is_capturing = get_stream(current.device).state.captured is not None
    if is_capturing and not all(group.get("capturable", True) for group in optimizer.param_groups):
        message = (
            f"{type(optimizer).__name__} counts its steps on the host, so every replay of this graph will use the "
            "count of the captured step; make the optimizer with capturable=True"
        )
        warn_at(call_site(), message, RuntimeWarning)


class Graph:
    """Work that is captured once from the current stream, and then replayed on whichever stream is current."""

    def __init__(self) -> None:
        self._open: tuple[TorchStream, EngineGraph, ExitStack] | None = None
        self._graph: EngineGraph | None = None
        self._pool: _Pool | None = None
        self._handle: PoolHandle = (0, 0)
        self._draws = CapturedDraws()
        self._device = 0

    def capture_begin(self, pool: PoolHandle | None = None, capture_error_mode: str = "global") -> None:
        """Begin to record. Whatever the `capture_error_mode`, only this thread's calls can invalidate the capture."""
        if capture_error_mode not in _ERROR_MODES:
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode!r}; expected one of {_ERROR_MODES}")
        if pool is not None and not (isinstance(pool, tuple) and len(pool) == 2):
            raise TypeError(f"pool must come from graph_pool_handle() or another graph's pool(), but is {pool!r}")
        if self._graph is not None or self._open is not None:
            raise RuntimeError("this graph already owns a captured graph; call reset() first, or make another")
        if not current.stream_ids[current.device]:
            raise RuntimeError(
                "NPU graphs must be captured on a non-default stream; use `with torch.npu.graph(graph):`, or make "
                "another stream current"
            )
        current.raise_deferred()
        stream = get_stream(current.device)
        guards = stream.state.runtime.guards
        self._device, self._handle = current.device, pool or graph_pool_handle()
        self._pool = _pools.setdefault(self._handle, _Pool())
        with ExitStack() as stack:
            graph = stack.enter_context(stream.stream.capture())
            assert stream.state.captured is not None
            capture = stream.state.captured.capture
            self._draws = captured_draws[capture] = CapturedDraws()
            stack.callback(self._pool.add, capture.memory.pooled)
            stack.callback(guards.pop, self._keep_other_graphs_memory, None)
            guards[self._keep_other_graphs_memory] = threading.get_ident()
            stack.enter_context(register_optimizer_step_pre_hook(_warn_of_step_counts_on_the_host))
            self._open = stream, graph, stack.pop_all()

    def _keep_other_graphs_memory(self, operation: Operation) -> None:
        for pool in list(_pools.values()) if operation.stream.is_captured else ():
            spans = (*operation.reads, *operation.writes, *operation.indexed)
            pool.used_by_others.update(span.owner for span in spans if span.allocation in pool.allocations)

    def capture_end(self) -> None:
        if self._open is None:
            raise RuntimeError("capture_end() called before capture_begin()")
        stream, graph, stack = self._open
        if get_stream(current.device) is not stream:
            raise RuntimeError(f"Capture must end on the same stream it began on, which is {stream.state}")
        self._open = None
        with stack:
            current.raise_deferred()
        self._graph = graph

    def _end_block(self, error: BaseException | None) -> None:
        """End a `with` block's capture. After an error there is no graph, and no second error hides the first."""
        try:
            if error is None:
                self.capture_end()
        finally:
            self._abandon_capture()

    def _abandon_capture(self) -> None:
        if self._open is not None:
            stack, self._open = self._open[2], None
            stack.__exit__(RuntimeError, RuntimeError("the capture was abandoned"), None)

    def replay(self) -> None:
        """Queue one run on the current stream. Its random operators draw new numbers."""
        graph, stream = self._captured("replay"), get_stream(self._device)
        current.raise_deferred()
        if self._draws and stream.state.captured is None:
            Launch(stream).queue("advance the random state", self._draws.reserve())
        graph.replay(stream=stream.stream)
        stream.note_queued()

    def reset(self) -> None:
        """Release the graph and its memory, so that it can capture again."""
        self._abandon_capture()
        if self._graph is not None:
            self._graph.close()
        self._graph = self._pool = None

    def pool(self) -> PoolHandle:
        self._captured("pool")
        return self._handle

    def debug_dump(self, debug_path: str) -> None:
        raise NotImplementedError("the simulator cannot dump a graph; set NPURT_TRACE=trace.json to see its replays")

    def _captured(self, name: str) -> EngineGraph:
        if self._graph is None:
            raise RuntimeError(f"Called {name}() on a graph without a preceding successful capture")
        return self._graph


def prepare_for_capture() -> None:
    """Do what torch's `with` blocks do before they capture."""
    device = Device(current.device)
    device.synchronize()
    device.empty_cache()


class AcceleratorGraph(Graph):
    """`torch.accelerator.Graph`, which would otherwise need an implementation in C++."""

    def __init__(
        self, keep_graph: bool = False, *, pool: PoolHandle | None = None, capture_error_mode: str = "default"
    ) -> None:
        super().__init__()
        self.graph_pool = pool
        self.capture_error_mode = capture_error_mode

    def capture_begin(self) -> None:  # type: ignore[override]
        mode = self.capture_error_mode
        super().capture_begin(self.graph_pool, "global" if mode == "default" else mode)

    def instantiate(self) -> None:
        """Check that there is a graph, which was made ready when its capture ended."""
        self._captured("instantiate")

    def __enter__(self) -> None:
        prepare_for_capture()
        self.capture_begin()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._end_block(error)


def patch_accelerator_graph() -> None:
    torch.accelerator.Graph = torch.accelerator.graphs.Graph = AcceleratorGraph
