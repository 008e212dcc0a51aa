"""Graphs: work that is captured once and replayed many times."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from npurt.driver import format_site
from npurt.engine import GraphState, StreamState
from npurt.runtime._not_picklable import NotPicklable

if TYPE_CHECKING:
    from npurt.runtime._stream import Stream


class Graph(NotPicklable):
    """Work that `Stream.capture` has recorded, with the memory that was allocated for it.

    A replay repeats the same operations on the same arrays, with the scalars, shapes and rows of the capture. To give
    it new input, copy that into the arrays. The graph does not keep alive the arrays from outside its capture.

    Example:
        >>> device = npurt.Device(0)
        >>> stream, x = device.default_stream, device.zeros(2)
        >>> with stream.capture() as graph:
        ...     y = ops.multiply(ops.add(x, 1), 10)
        >>> _ = x.copy_from([1, 2])
        >>> graph.replay()
        >>> y.numpy().tolist()
        [20.0, 30.0]
    """

    __slots__ = ("__weakref__", "_resolve_stream", "_state")
    _state: GraphState
    _resolve_stream: Callable[[Stream | None], StreamState]

    def __init__(self) -> None:
        raise TypeError("a Graph comes from a capture: `with stream.capture() as graph:`")

    def __repr__(self) -> str:
        state = self._state
        contents = f"of {len(state.operations)} operations" if state.is_open else "closed"
        return f"<npurt.Graph captured at {format_site(state.site)} on device {state.device.index}, {contents}>"

    def __del__(self) -> None:
        if hasattr(self, "_state"):
            self._state.close_later()

    def replay(self, *, stream: Stream | None = None) -> None:
        """Queue one run of the graph, as a single operation. The call does not block.

        If the graph communicates, the other ranks must replay the graphs that they captured together with it.

        Args:
            stream: The stream that runs it, of the graph's device. By default, the one that captured it.

        Raises:
            CaptureError: An array that the graph uses was freed or dropped, or the graph or `stream` is still
                capturing.
            RaceError: Another stream uses one of the graph's arrays, and nothing orders the two.
            ClosedError: The graph, the stream or one of the graph's communicators is closed.
        """
        self._state.replay(self._resolve_stream(stream))

    def close(self) -> None:
        """Release the graph and its memory, once its queued replays are done. Closing twice is harmless.

        The call does not block. Arrays that the capture allocated stay valid. Dropping the graph closes it too.
        """
        self._state.close_soon()


@contextmanager
def capture_graph(
    origin: Callable[[], StreamState], resolve: Callable[[Stream | None], StreamState]
) -> Iterator[Graph]:
    """Implement `Stream.capture`. `resolve` gives the state of the stream that a replay names."""
    graph = object.__new__(Graph)
    graph._state, graph._resolve_stream = GraphState(origin()), resolve
    yield from graph._state.capture(graph)
