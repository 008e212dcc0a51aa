"""torch's collectives in terms of a communicator's. Each queues its work on a channel whose call has begun."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from npurt.pytorch.distributed._channel import Channel
from npurt.pytorch.distributed._reductions import Reduction


def all_reduce(channel: Channel, tensor: Any, reduction: Reduction) -> None:
    reduction.run(channel, [tensor], tensor, channel.comm.all_reduce)


def reduce(channel: Channel, tensor: Any, reduction: Reduction, root: int) -> None:
    output = tensor if channel.comm.rank == root else None
    reduction.run(channel, [tensor], output, partial(channel.comm.reduce, root=root))


def reduce_scatter(
    channel: Channel, output: Any, inputs: Sequence[Any], reduction: Reduction, counts: Sequence[int] | None = None
) -> None:
    """`inputs` are joined, and then divided equally or by `counts` of elements."""
    _check_dtypes(channel, [output, *inputs])
    _check_parts(channel, "input", sum(tensor.numel() for tensor in inputs), output.numel(), counts)
    reduction.run(channel, inputs, output, partial(channel.comm.reduce_scatter, counts=_if_uneven(counts)))


def broadcast(channel: Channel, tensor: Any, root: int) -> None:
    array = channel.source(tensor) if channel.comm.rank == root else channel.target(tensor)
    channel.comm.broadcast(array, root=root, stream=channel.stream)


def all_gather(channel: Channel, outputs: Sequence[Any], tensor: Any, counts: Sequence[int] | None = None) -> None:
    """The parts are equal or have `counts` elements, and fill the `outputs` in turn."""
    _check_dtypes(channel, [tensor, *outputs])
    size = sum(output.numel() for output in outputs)
    _check_parts(channel, "output", size, tensor.numel(), counts)
    flat = outputs[0] if len(outputs) == 1 else channel.temporary(size, tensor.dtype)
    x = channel.source(tensor if tensor.is_contiguous() else channel.pack([tensor]))
    channel.comm.all_gather(x, channel.target(flat), counts=_if_uneven(counts), stream=channel.stream)
    if flat is not outputs[0]:
        channel.unpack(flat, outputs)


def gather(channel: Channel, outputs: Sequence[Any], tensor: Any, root: int) -> None:
    comm, x = channel.comm, channel.source(tensor if tensor.is_contiguous() else channel.pack([tensor]))
    if comm.rank != root:
        comm.gather(x, root=root, stream=channel.stream)
        return
    _check_equal_parts(channel, outputs, tensor)
    flat = channel.temporary(comm.size * tensor.numel(), tensor.dtype)
    comm.gather(x, channel.target(flat), root=root, stream=channel.stream)
    channel.unpack(flat, outputs)


def scatter(channel: Channel, output: Any, inputs: Sequence[Any], root: int) -> None:
    flat = None
    if channel.comm.rank == root:
        _check_equal_parts(channel, inputs, output)
        flat = channel.pack(inputs)
    x = None if flat is None else channel.source(flat)
    channel.comm.scatter(x, channel.target(output), root=root, stream=channel.stream)


def all_to_all(channel: Channel, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    _check_dtypes(channel, [*inputs, *outputs])
    sent, received = counts_of(channel, inputs), counts_of(channel, outputs)
    flat = channel.temporary(sum(received), outputs[0].dtype)
    _exchange(channel, flat, channel.pack(inputs), received, sent)
    channel.unpack(flat, outputs)


def all_to_all_single(
    channel: Channel, output: Any, tensor: Any, output_rows: Sequence[int], input_rows: Sequence[int]
) -> None:
    _check_dtypes(channel, [tensor, output])
    received, sent = counts_of_rows(channel, output, output_rows), counts_of_rows(channel, tensor, input_rows)
    overlaps = channel.source(tensor)._span.overlaps(channel.source(output)._span)
    _exchange(
        channel, output, channel.pack([tensor]) if overlaps or not tensor.is_contiguous() else tensor, received, sent
    )


def _exchange(channel: Channel, output: Any, tensor: Any, received: Sequence[int], sent: Sequence[int]) -> None:
    x, out = channel.source(tensor), channel.target(output)
    channel.comm.all_to_all(x, out, send_counts=sent, recv_counts=received, stream=channel.stream)


def counts_of(channel: Channel, tensors: Sequence[Any]) -> list[int]:
    """Return the numbers of elements in a list that has a tensor for each rank."""
    if len(tensors) != channel.comm.size:
        raise RuntimeError(
            f"{channel.call} got a list of {len(tensors)} tensors, but {channel} has {channel.comm.size} ranks"
        )
    return [tensor.numel() for tensor in tensors]


def counts_of_rows(channel: Channel, tensor: Any, rows: Sequence[int] | None) -> list[int]:
    """Return how many elements of a tensor belong to each rank, given split sizes or none for equal parts."""
    size, length = channel.comm.size, tensor.shape[0] if tensor.dim() else 1
    got = f"{channel.call} on {size} ranks got shape {list(tensor.shape)}"
    if not rows:
        if length % size:
            raise RuntimeError(f"Tensor's dim 0 does not divide equally across group size: {got}")
        rows = [length // size] * size
    if len(rows) != size:
        raise RuntimeError(f"Number of tensor splits not equal to group size: {got} and split sizes {list(rows)}")
    if sum(rows) != length:
        raise RuntimeError(f"Split sizes doesn't match total dim 0 size: {got} and split sizes {list(rows)}")
    return [count * tensor.shape[1:].numel() for count in rows]


def _if_uneven(counts: Sequence[int] | None) -> Sequence[int] | None:
    return counts if counts and min(counts) != max(counts) else None


def _check_dtypes(channel: Channel, tensors: Sequence[Any]) -> None:
    if len(dtypes := {str(tensor.dtype) for tensor in tensors}) > 1:
        raise RuntimeError(f"Tensors must have identical type: {channel.call} got {' and '.join(sorted(dtypes))}")


def _check_parts(channel: Channel, role: str, whole: int, own: int, counts: Sequence[int] | None) -> None:
    """Raise unless the `whole` has a part for each rank, and this rank's has `own` elements."""
    comm = channel.comm
    if counts is None and whole != own * comm.size:
        raise RuntimeError(
            f"{channel.call}: the {role} has {whole} elements, but needs {own} for each of {comm.size} ranks"
        )
    if counts is not None and counts[comm.rank] != own:
        raise RuntimeError(
            f"{channel.call}: part {comm.rank} of the {role} has {counts[comm.rank]} elements, but this rank's own "
            f"tensor has {own}"
        )


def _check_equal_parts(channel: Channel, parts: Sequence[Any], own: Any) -> None:
    _check_dtypes(channel, [own, *parts])
    if set(counts := counts_of(channel, parts)) != {own.numel()}:
        raise RuntimeError(
            f"{channel.call}: each tensor in the list needs {own.numel()} elements, but they have {counts}"
        )
