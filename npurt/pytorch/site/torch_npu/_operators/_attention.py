"""`npu_fusion_attention`, by its documented formula: dropout(softmax(mask(scale * (pse + q @ k.T)))) @ v.

Unlike the fused kernel, it keeps the whole score matrix, which shows in the memory statistics.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from npurt.pytorch import default_generators
from torch_npu._operators._define import check_floats, operator

_UNLIMITED = 2**31 - 1
_COMPRESSED_MASK = (2048, 2048)
_STATISTICS_WIDTH = 8
"""The softmax's maximum and sum come with each value repeated this often."""
_TO_BNSD = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}
_BAND, _FULL, _CAUSAL_FROM_START, _CAUSAL_FROM_END, _BAND_FROM_END = range(5)

_SCHEMA = f"""(
    Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, Tensor? padding_mask=None,
    Tensor? atten_mask=None, float scale=1., float keep_prob=1., int pre_tockens={_UNLIMITED},
    int next_tockens={_UNLIMITED}, int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None,
    int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False,
    str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0
) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"""


def _fail(problem: str) -> NoReturn:
    raise RuntimeError(f"npu_fusion_attention: {problem}")


class _Attention(NamedTuple):
    """A call's options, which are the same for each of its sequences."""

    pse: Any
    mask: Any
    """True where a query must not see a key."""
    sparse_mode: int
    before: int
    after: int
    scale: float
    keep_prob: float

    def hidden(self, queries: int, keys: int) -> Any:
        """Return the mask of one score matrix."""
        mask, mode = self.mask.bool(), self.sparse_mode
        if mode == _FULL:
            return mask[..., :queries, :keys]
        before, after = (self.before, self.after) if mode in (_BAND, _BAND_FROM_END) else (_UNLIMITED, 0)
        diagonal = keys - queries if mode in (_CAUSAL_FROM_END, _BAND_FROM_END) else 0
        outside = ~mask.new_ones(queries, keys).tril(diagonal + min(after, _UNLIMITED)).triu(diagonal - before)
        if mode == _BAND:
            return mask[..., :queries, :keys] | outside
        return torch.where(outside, mask[0, 1], mask[0, 0])  # so an inverted mask gives wrong results here too

    def check_mask(self, queries: int, keys: int) -> None:
        if self.mask is None:
            return
        if self.mask.dtype not in (torch.bool, torch.uint8):
            _fail(f"atten_mask must be bool or uint8, with True where masked, but is {self.mask.dtype}")
        shape = tuple(self.mask.shape)
        if self.sparse_mode not in (_BAND, _FULL):
            if shape != _COMPRESSED_MASK:
                _fail(f"sparse_mode {self.sparse_mode} needs the mask ones(2048, 2048).triu(1), not one of {shape}")
        elif len(shape) not in (2, 4) or shape[-2:] != (queries, keys):
            _fail(f"atten_mask must have 2 or 4 dimensions that end in {(queries, keys)}, but has shape {shape}")

    def attend(self, query: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
        """Return the output, and the softmax's maximum and sum. All are in the layout BNSD."""
        heads, shared_heads = query.shape[1], key.shape[1]
        if key.shape[:3] != value.shape[:3] or query.shape[::3] != key.shape[::3] or heads % max(shared_heads, 1):
            shapes = ", ".join(str(tuple(each.shape)) for each in (query, key, value))
            _fail(f"as (batch, heads, sequence, head size), query, key and value do not fit each other: {shapes}")
        key, value = (each.float().repeat_interleave(heads // shared_heads, 1) for each in (key, value))
        scores = query.float() @ key.mT
        scores = (scores if self.pse is None else scores + self.pse) * self.scale
        lowest = torch.finfo(torch.float32).min
        hidden = None if self.mask is None else self.hidden(*scores.shape[2:])
        if hidden is not None:
            scores = scores.masked_fill(hidden, lowest)
        if scores.shape[3]:
            maximum = scores.detach().amax(3, keepdim=True)
        else:
            maximum = scores.new_full((*scores.shape[:3], 1), lowest)
        total = (scores.detach() - maximum).exp_().sum(3, keepdim=True)
        weights = scores.softmax(3)
        if hidden is not None:
            weights = weights.masked_fill(hidden, 0)  # a query that sees no key gives zeros
        output = torch.nn.functional.dropout(weights, 1 - self.keep_prob) @ value
        return output.to(query.dtype), *(each.repeat(1, 1, 1, _STATISTICS_WIDTH) for each in (maximum, total))


def _attend_to_batch(attention: _Attention, inputs: list[Any], heads: int, layout: str) -> tuple[Any, Any, Any, int]:
    if "H" in layout:
        size = inputs[0].shape[2] // heads
        if not size or inputs[0].shape[2] % heads or inputs[1].shape[2] % size:
            _fail(f"the widths {[each.shape[2] for each in inputs]} cannot be split for a head_num of {heads}")
        shared_heads = inputs[1].shape[2] // size
        counts = (heads, shared_heads, shared_heads)
        inputs = [each.unflatten(2, (count, -1)) for each, count in zip(inputs, counts, strict=True)]
    order = _TO_BNSD[layout]
    query, key, value = (each.permute(order) for each in inputs)
    attention.check_mask(query.shape[2], key.shape[2])
    output, maximum, total = attention.attend(query, key, value)
    output = output.permute([order.index(dim) for dim in range(4)]).contiguous()
    return output.flatten(2) if "H" in layout else output, maximum, total, query.shape[:3].numel() * key.shape[2]


def _sequences(name: str, ends: Sequence[int] | None, tokens: int) -> list[slice]:
    """Return each sequence's tokens, from their running totals. Zeros at the end stand for no sequence."""
    ends = list(ends or ())
    while ends and not ends[-1]:
        ends.pop()
    if not ends or ends != sorted(ends) or ends[0] < 0 or ends[-1] > tokens:
        _fail(f"the layout TND needs {name}, as running totals of the lengths up to {tokens} tokens, but got {ends}")
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _attend_to_packed(
    attention: _Attention, inputs: list[Any], query_ends: Any, key_ends: Any, is_token_major: bool
) -> tuple[Any, Any, Any, int]:
    tokens, heads = inputs[0].shape[:2]
    rows = _sequences("actual_seq_qlen", query_ends, tokens)
    columns = _sequences("actual_seq_kvlen", key_ends, len(inputs[1]))
    if len(rows) != len(columns):
        _fail(f"actual_seq_qlen has {len(rows)} sequences, but actual_seq_kvlen has {len(columns)}")
    lengths = [(row.stop - row.start, column.stop - column.start) for row, column in zip(rows, columns, strict=True)]
    attention.check_mask(*map(max, zip(*lengths, strict=True)))
    query, key, value = (each.transpose(0, 1)[None] for each in inputs)
    results = []
    for row, column in zip(rows, columns, strict=True):
        output, *statistics = attention.attend(query[:, :, row], key[:, :, column], value[:, :, column])
        ordered = [each[0].transpose(0, 1) if is_token_major else each for each in statistics]
        results.append([output[0].transpose(0, 1), *(each.reshape(-1, heads, _STATISTICS_WIDTH) for each in ordered)])
    padding = (0, 0, 0, 0, 0, tokens - rows[-1].stop)
    output, maximum, total = (torch.nn.functional.pad(torch.cat(each), padding) for each in zip(*results, strict=True))
    return output, maximum, total, heads * sum(queries * keys for queries, keys in lengths)


@operator(" ".join(_SCHEMA.split()).replace("( ", "("))
def npu_fusion_attention(
    query: Any,
    key: Any,
    value: Any,
    head_num: int,
    input_layout: str,
    pse: Any = None,
    padding_mask: Any = None,
    atten_mask: Any = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Any = None,
    dropout_mask: Any = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Any, Any, Any, Any, int, int, int]:
    """Return the output, the softmax's maximum and sum, an unused tensor, and the dropout's seed, offset and count.

    `inner_precise`, `gen_mask_parallel` and `sync` choose among kernels for the same formula, so they change nothing.
    """
    layout, inputs = input_layout.upper(), [query, key, value]
    unsupported = {
        "padding_mask": padding_mask is not None,
        "prefix": bool(prefix),
        "sink": sink is not None,
        "dropout_mask": dropout_mask is not None,
        "seed or offset": bool(seed or offset),
        f"sparse_mode {sparse_mode}": sparse_mode not in range(5),
        "pse with the layout TND": pse is not None and layout == "TND",
    }
    for option, is_given in unsupported.items():
        if is_given:
            raise NotImplementedError(f"npu_fusion_attention: {option} is not in npurt's simulator")
    _check_inputs(inputs, head_num, layout)
    if not 0 < keep_prob <= 1:
        _fail(f"keep_prob must be above 0 and at most 1, but is {keep_prob}")
    if softmax_layout and not softmax_layout == layout == "TND":
        _fail(f"softmax_layout can only be 'TND', with that input_layout, but is {softmax_layout!r}")
    if keep_prob < 1:
        generator = default_generators[query.get_device()]
        seed, offset = generator.initial_seed() % 2**63, generator.get_offset()
    attention = _Attention(pse, atten_mask, sparse_mode, pre_tockens, next_tockens, scale, keep_prob)
    if layout == "TND":
        results = _attend_to_packed(attention, inputs, actual_seq_qlen, actual_seq_kvlen, bool(softmax_layout))
    else:
        results = _attend_to_batch(attention, inputs, head_num, layout)
    output, maximum, total, count = results
    return output, maximum, total, query.new_empty(0), seed, offset, count


def _check_inputs(inputs: list[Any], heads: int, layout: str) -> None:
    check_floats("npu_fusion_attention", query=inputs[0])
    if layout not in (*_TO_BNSD, "TND"):
        _fail(f"input_layout must be BSH, SBH, BSND, BNSD or TND, but is {layout!r}")
    if any(each.dim() != len(layout) or each.dtype != inputs[0].dtype for each in inputs):
        found = ", ".join(f"{each.dtype} of {tuple(each.shape)}" for each in inputs)
        _fail(f"query, key and value need one dtype, and {len(layout)} dimensions for {layout}, but are {found}")
    if heads < 1 or ("N" in layout and inputs[0].shape[layout.index("N")] != heads):
        _fail(f"head_num is {heads}, but the query has shape {tuple(inputs[0].shape)} in the layout {layout}")
