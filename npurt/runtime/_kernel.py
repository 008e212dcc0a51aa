"""Python functions as kernels."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Protocol, cast, overload

import numpy as np

from npurt._threads import this_thread
from npurt.engine import HostCall, Operation, Workload, call_site, check_can_launch_natively, enqueue
from npurt.runtime._arguments import describe
from npurt.runtime._array_span import ArraySpan
from npurt.runtime._buffer import Buffer
from npurt.runtime._cost import CostLike, as_workload
from npurt.runtime._host_work import Viewer, run_on_host
from npurt.runtime._native import make_native_call
from npurt.runtime._rows import OnlyRows, guard_rows
from npurt.runtime._stream import Stream, resolve_stream

_UNKNOWN = Workload("unknown")


class Kernel(Protocol):
    """What `kernel` returns: a callable that queues the decorated function on `stream`."""

    def __call__(self, *args: Any, stream: Stream | None = None, **kwargs: Any) -> None: ...

    def native(self, *drivers: str) -> Callable[[Callable[..., object]], Kernel]:
        """Return a decorator that gives the kernel another body for these drivers, and returns the kernel."""


@overload
def kernel(
    function: Callable[..., object], /, *, writes: str | Iterable[str] = (), cost: CostLike | None = None
) -> Kernel: ...
@overload
def kernel(
    *, writes: str | Iterable[str] = (), cost: CostLike | None = None
) -> Callable[[Callable[..., object]], Kernel]: ...
def kernel(
    function: Callable[..., object] | None = None, /, *, writes: str | Iterable[str] = (), cost: CostLike | None = None
) -> Kernel | Callable[[Callable[..., object]], Kernel]:
    """Turn a Python function into a kernel, which runs on a stream.

    Calling the kernel queues it and returns `None` without blocking. The call takes the function's arguments and
    `stream=`, which defaults to the default stream of its arrays' device. npurt arrays arrive as NumPy views that are
    valid while the kernel runs, NumPy arrays as copies made at the call, and other arguments as they are. So do not
    change a list or dict until the kernel has run; the checker warns of that. Arrays inside one do not become views.

    The function's return value is dropped, and it may not call npurt. If it raises, a later wait raises `KernelError`.

    `@my_kernel.native("acl")` gives the kernel another body, which that driver uses instead. It runs during the call,
    gets the same arguments and `stream=`, and queues your own device work on `stream.native_handle`. Its arrays are
    npurt's, for their shapes, views, `data_ptr()` and DLPack; it may not call npurt otherwise. The work is checked,
    traced and keeps its memory as the function's would. If the body raises, so does the call.

    Args:
        function: The function, if the decorator is used without parentheses.
        writes: The names of the parameters whose arrays the kernel writes. All other arrays are read-only.
        cost: For `npurt predict`: its seconds on a real device, or a `Cost`, or a function that returns either. That
            is called at each launch with the kernel's arguments, whose arrays are npurt's. It changes nothing in a run.

    Returns:
        The kernel or, without `function`, a decorator that makes one.

    Raises:
        TypeError: `function` is not callable, or is a generator or coroutine function; or `cost` is none of the above.
        ValueError: `writes` names a parameter that the function lacks, or the function has one named `stream`.

    Example:
        >>> @npurt.kernel(writes=["y"])
        ... def axpy(y, a, x):
        ...     y += a * x
        >>> device = npurt.Device(0)
        >>> y = device.full(2, 1.0)
        >>> axpy(y, 10, device.asarray([1, 2], "float32"))
        >>> y.numpy().tolist()
        [11.0, 21.0]
    """
    names = frozenset([writes] if isinstance(writes, str) else writes)
    if function is None:
        return lambda function: _make_kernel(function, names, cost)
    return _make_kernel(function, names, cost)


class _Parameters:
    """A kernel's signature, which tells which arguments of a call are written.

    Binding a signature is slow, so the answer is cached for each count of positional arguments and list of keywords.
    """

    def __init__(self, function: Callable[..., object], name: str, writes: frozenset[str]) -> None:
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            raise ValueError(f"{name} is a built-in whose parameters are unknown; wrap it in a function") from None
        self._name = name
        self._writes = writes
        self._forms: dict[tuple[object, ...], frozenset[int | str]] = {}
        known = list(self._signature.parameters)
        if not writes <= set(known):
            raise ValueError(
                f"{name}: writes names {sorted(map(str, writes - set(known)))}, but its parameters are {known}"
            )
        if "stream" in known:
            raise ValueError(f"{name}: a kernel's `stream=` says where it runs; rename that parameter")

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> frozenset[int | str]:
        """Return the positions and keywords that are written, or raise for a call that does not fit."""
        form = (len(args), *kwargs)
        if form not in self._forms:
            try:
                bound = self._signature.bind(*range(len(args)), **{key: key for key in kwargs}).arguments
            except TypeError as error:
                raise TypeError(f"{self._name}: {error}") from None
            places = [bound[name] for name in self._writes if name in bound]
            self._forms[form] = frozenset(
                key for place in places for key in (place if isinstance(place, tuple | dict) else (place,))
            )
        return self._forms[form]


def _make_kernel(function: Callable[..., object], written_names: frozenset[str], cost: CostLike | None) -> Kernel:
    """Check the function once, and return the wrapper that queues it."""
    if not callable(function):
        raise TypeError(f"kernel decorates a function, not {describe(function)}; write @npurt.kernel(writes=[...])")
    name = f"kernel {getattr(function, '__name__', type(function).__name__)}"
    _check_plain(name, function)
    if cost is not None and not callable(cost):
        as_workload(name, cost, ())
    parameters = _Parameters(function, name, written_names)
    native_bodies: dict[str, Callable[..., object]] = {}

    @functools.wraps(function)
    def launch(*args: Any, stream: Stream | None = None, **kwargs: Any) -> None:
        if stream is None and args and isinstance(args[-1], Stream):
            raise TypeError(f"{name}: a stream is passed by keyword, as stream=")
        written = parameters.written(args, kwargs)
        _launch(function, native_bodies, name, cost, written, args, kwargs, stream)

    def native(*drivers: str) -> Callable[[Callable[..., object]], Kernel]:
        if not drivers or not all(isinstance(driver, str) for driver in drivers):
            raise TypeError(f'{name}: native takes the names of drivers, as in @my_kernel.native("acl")')

        def register(body: Callable[..., object]) -> Kernel:
            if body is launch:
                raise TypeError(f'{name}: for one body on several drivers, list them, as in .native("acl", "cpu")')
            _check_native_body(name, body)
            native_bodies.update(dict.fromkeys(drivers, body))
            return cast("Kernel", launch)

        return register

    vars(launch)["native"] = native
    return cast("Kernel", launch)


def _check_plain(name: str, function: Callable[..., object]) -> None:
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError(f"{name} would never run its body; a kernel is a plain function, without yield or async")


def _check_native_body(name: str, body: Callable[..., object]) -> None:
    if not callable(body):
        raise TypeError(f"{name}: a native body is a function, not {describe(body)}")
    _check_plain(name, body)
    try:
        inspect.signature(body).bind_partial(stream=None)
    except TypeError:
        raise TypeError(f"{name}: a native body also gets stream=; add that parameter after the kernel's") from None


def _launch(
    function: Callable[..., object],
    native_bodies: dict[str, Callable[..., object]],
    name: str,
    cost: CostLike | None,
    written: frozenset[int | str],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    stream: Stream | None,
) -> None:
    """Queue one call of a kernel. `written` holds the positions and keywords of the arguments that it writes."""
    reads: list[ArraySpan] = []
    writes: list[ArraySpan] = []
    others: dict[Any, Any] = {}
    for key, value in (*enumerate(args), *kwargs.items()) if kwargs else enumerate(args):
        if isinstance(value, (Buffer, OnlyRows)):
            (writes if key in written else reads).append(value._span)
        elif key in written and value is not None:
            _refuse_written(name, key, value)
        elif not isinstance(value, np.ndarray):
            others[key] = value
    stream_state = resolve_stream(name, stream, reads + writes)
    site = call_site()
    if callable(cost):
        arrays = map(_whole_array, args), {key: _whole_array(value) for key, value in kwargs.items()}
        workload = as_workload(name, cost(*arrays[0], **arrays[1]), reads + writes)
    else:
        workload = _UNKNOWN if cost is None else as_workload(name, cost, reads + writes)
    if native_bodies and (body := native_bodies.get(stream_state.runtime.settings.driver)) is not None:
        check_can_launch_natively(f"the native body of {name}", stream_state)
        command = make_native_call(body, args, kwargs, stream_state)
        operation = Operation(name, site, stream_state, reads, writes, (command,))
        operation.updates, operation.stated = writes, workload
        enqueue(operation)
        return
    for wrap_kernel in stream_state.runtime.services.observers.wrap_kernel:
        function = wrap_kernel(name, site, stream_state, function, others)
    function = guard_rows(function, writes, args, kwargs)

    def make_call(view: Viewer) -> HostCall:
        def convert(key: int | str, value: Any) -> Any:
            if isinstance(value, (Buffer, OnlyRows)):
                return view(value._span, key in written)
            return value.copy() if isinstance(value, np.ndarray) else value

        positional = list(map(convert, range(len(args)), args)) if args else args
        keywords = {key: convert(key, value) for key, value in kwargs.items()} if kwargs else kwargs
        return HostCall(_run, (function, positional, keywords))

    run_on_host(name, stream_state, reads, writes, make_call, site, updates=writes, workload=workload)


def _whole_array(argument: object) -> object:
    return argument._array if isinstance(argument, OnlyRows) else argument


def _refuse_written(name: str, key: object, value: object) -> NoReturn:
    fix = "upload it with device.asarray()"
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    if isinstance(next(iter(items), None), Buffer):
        fix = "pass each array as an argument of its own, as in kernel(*arrays) with writes=['arrays']"
    raise TypeError(
        f"{name}: argument {key!r} is in `writes`, so it must be an npurt array, not {describe(value)}; {fix}"
    )


def _run(function: Callable[..., object], args: Iterable[Any], kwargs: dict[str, Any]) -> None:
    """Run a kernel's function, and refuse its calls to npurt."""
    outer = this_thread.refusal
    try:
        this_thread.refusal = "a kernel may not call npurt; pass each array as an argument of its own, and use NumPy"
        function(*args, **kwargs)
    except ValueError as error:
        if "read-only" in str(error):
            error.args = (f"{error}; to write an array, name it in @npurt.kernel(writes=[...])",)
        raise
    finally:
        this_thread.refusal = outer
