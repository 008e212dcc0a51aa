"""Random state. An operator takes its seed at the call, so its values do not depend on when its stream runs it."""

from __future__ import annotations

import secrets
import struct
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from npurt.engine import StreamState
from npurt.pytorch._storage import HOST, npu_device
from npurt.pytorch._streams import current

HostGenerator: Any = torch.Generator
_STATE = struct.Struct("<QQ")
_STEP = 4
"""How far one operator advances the offset, which must stay a multiple of this."""
_DEFAULT_SEED = 67280421310721

_by_identity: weakref.WeakValueDictionary[int, Generator] = weakref.WeakValueDictionary()
"""By `_cdata`, since a kernel gets a new, plain wrapper of the C++ object."""


class _AnyGenerator(type(HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, HostGenerator)


class Generator(HostGenerator, metaclass=_AnyGenerator):
    """`torch.Generator`. Making one for an NPU needs a hook in C++, so a CPU generator stands for it.

    Its state is a seed and an offset in 16 bytes, as on hardware.
    """

    def __new__(cls, device: Any = "cpu") -> Any:
        device = torch.device(device)
        if device.type != "npu":
            return HostGenerator(device)
        self = super().__new__(cls)
        self._device = npu_device(current.device if device.index is None else device.index)
        self._seed, self._offset = _DEFAULT_SEED, 0
        _by_identity[self._cdata] = self
        return self

    def __init__(self, device: Any = "cpu") -> None:
        self._seed: int
        self._offset: int

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self._device,), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)

    @property
    def device(self) -> Any:
        return self._device

    def manual_seed(self, seed: int) -> Generator:
        super().manual_seed(seed)  # it checks the seed, and wraps a negative one around
        self._seed, self._offset = super().initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53))._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Generator:
        if offset % _STEP or not 0 <= offset < 1 << 64:
            raise RuntimeError(f"offset must be a multiple of {_STEP} that fits in 64 unsigned bits, not {offset}")
        self._offset = offset
        return self

    def get_state(self) -> Any:
        return torch.tensor(list(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8, device=HOST)

    def set_state(self, state: Any) -> Generator:
        if not isinstance(state, torch.Tensor) or state.dtype != torch.uint8 or not state.is_cpu:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.numel() not in (8, _STATE.size):
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(state.tolist()).ljust(_STATE.size, b"\0"))
        return self

    def clone_state(self) -> Generator:
        return Generator(self._device).set_state(self.get_state())

    def graphsafe_get_state(self, *args: Any) -> NoReturn:
        raise NotImplementedError("simulated generators cannot share a state; use get_state() and set_state()")

    graphsafe_set_state = graphsafe_get_state

    def advance(self, operators: int) -> tuple[int, int]:
        """Skip the numbers of some operators, and return the seed and offset from before."""
        state = self._seed, self._offset
        self._offset += _STEP * operators
        return state


class _DefaultGenerators(dict[int, Generator]):
    """Each device's generator, made when it is first needed."""

    seed = _DEFAULT_SEED

    def __missing__(self, device: int) -> Generator:
        return self.setdefault(device, Generator(npu_device(device)).manual_seed(self.seed))

    def manual_seed_all(self, seed: int) -> None:
        self.seed = seed
        for generator in list(self.values()):
            generator.manual_seed(seed)


default_generators = _DefaultGenerators()


class CapturedDraws:
    """The random operators of a graph. Each replay draws the numbers that they would if they were called then."""

    def __init__(self) -> None:
        self._counts: dict[Generator, int] = {}
        self._starts: dict[Generator, tuple[int, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, generator: Generator) -> Callable[[], Any]:
        index = self._counts.get(generator, 0)
        self._counts[generator] = index + 1
        return lambda: _seeded(self._starts[generator][0], self._starts[generator][1] + _STEP * index)

    def reserve(self) -> Callable[[], None]:
        """Advance the generators for one replay, and return what must run on its stream just before it."""
        starts = {generator: generator.advance(count) for generator, count in self._counts.items()}
        return lambda: self._starts.update(starts)


captured_draws: weakref.WeakKeyDictionary[object, CapturedDraws] = weakref.WeakKeyDictionary()
"""By the engine's `Capture`."""


def reserve_numbers(given: Any, stream: StreamState) -> Callable[[], Any]:
    """Take one operator's share of a generator, or of the device's, and return what makes a CPU generator for it."""
    generator = default_generators[stream.device.index] if given is None else _by_identity.get(given._cdata)
    if generator is None:
        raise RuntimeError("Expected a 'npu' device type for generator but found 'cpu'")
    if stream.captured is not None:
        return captured_draws.setdefault(stream.captured.capture, CapturedDraws()).add(generator)
    seed, offset = generator.advance(1)
    return lambda: _seeded(seed, offset)


def _seeded(seed: int, offset: int) -> Any:
    return HostGenerator().manual_seed(zlib.crc32(_STATE.pack(seed, offset)))  # the CPU's engine takes 32 bits
