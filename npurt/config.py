"""Every setting of npurt: its environment variable, its default and how its text is read."""

from __future__ import annotations

import math
import os
import re
import time
import warnings
from collections.abc import Callable
from typing import Generic, TypeVar, overload

from npurt.errors import ConfigError, ConfigWarning

__all__ = ["DEFAULT_TIMEOUT", "Settings", "format_size", "parse_bool", "parse_seconds", "parse_size"]

_T = TypeVar("_T")

_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:([kmgt])(?:i?b?)|b|bytes?)?", re.ASCII)
_DURATION = re.compile(r"(.*?)\s*(ms|s|sec|seconds?|m|min|minutes?|h|hours?)?", re.DOTALL)
DEFAULT_TIMEOUT = 600.0
_MAX_DEVICES = 1024
_JOB_START = "_NPURT_JOB_START"
_IMPORTED_AT = time.time()


def job_start() -> float:
    """Return when this job began: when its launcher, or else this process, imported npurt."""
    return float(os.environ.get(_JOB_START, _IMPORTED_AT))


def job_environment() -> dict[str, str]:
    """Return the variables that make a child process part of this job."""
    return {_JOB_START: repr(job_start())}


def parse_bool(text: str) -> bool:
    """Read `1`, `true`, `yes`, `on` or their opposites, in any letter case."""
    word = text.strip().lower()
    if word in ("1", "true", "yes", "on", "y"):
        return True
    if word in ("0", "false", "no", "off", "n"):
        return False
    raise ValueError("expected 1 or 0 (or true/false, yes/no, on/off)")


def parse_size(text: str) -> int:
    """Read a byte count such as `4096`, `512M`, `8G` or `1.5 GiB`. Every unit is a power of 1024."""
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    if match is None:
        raise ValueError("expected a size such as 4096, 512M or 8GiB")
    whole, _, fraction = match[1].partition(".")
    scale: int = 1024 ** (" kmgt".index(match[2] or " "))
    return int(whole + fraction) * scale // int("1" + "0" * len(fraction))


def parse_seconds(text: str) -> float:
    """Read a positive duration such as `30`, `2.5s`, `500ms`, `10min` or `inf`."""
    match = _DURATION.fullmatch(" ".join(text.lower().split()))
    assert match is not None  # the pattern takes any text
    unit = match[2] or "s"
    try:
        seconds = float(match[1]) * (0.001 if unit == "ms" else {"s": 1, "m": 60, "h": 3600}[unit[0]])
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError("expected a positive number of seconds such as 30, 2.5s or 10min; inf waits forever")
    return seconds


def format_size(nbytes: int) -> str:
    """Write a byte count the way PyTorch's allocator messages do."""
    if nbytes <= 1024:
        return f"{nbytes} bytes"
    unit = "KiB" if nbytes <= 1 << 20 else "MiB" if nbytes <= 1 << 30 else "GiB"
    return f"{nbytes / 1024 ** ' KMG'.index(unit[0]):.2f} {unit}"


def _choice(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(f"expected one of {', '.join(words)}")
        return text.lower()

    return parse


def _device_count(text: str) -> int:
    if not re.fullmatch(r"\+?\d{1,9}", text, re.ASCII) or not 1 <= int(text) <= _MAX_DEVICES:
        raise ValueError(f"expected a number of devices from 1 to {_MAX_DEVICES}")
    return int(text)


def _device_memory(text: str) -> int:
    nbytes = parse_size(text)
    if not 1 << 20 <= nbytes <= 1 << 40:
        raise ValueError(f"that is {format_size(nbytes)}; expected a size from 1MiB to 1TiB, such as 8GiB")
    return nbytes


def _path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


class _Setting(Generic[_T]):
    """One variable, read at its first use and then kept. A blank value counts as unset."""

    def __init__(self, variable: str, parse: Callable[[str], _T], default: _T) -> None:
        self.variable = variable
        self._parse = parse
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, settings: None, owner: type) -> _Setting[_T]: ...
    @overload
    def __get__(self, settings: Settings, owner: type) -> _T: ...
    def __get__(self, settings: Settings | None, owner: type) -> _Setting[_T] | _T:
        if settings is None:
            return self
        text = os.environ.get(self.variable, "")
        try:
            value = self._parse(text.strip()) if text.strip() else self._default
        except ValueError as error:
            raise ConfigError(f"{self.variable}={text!r}: {error}") from None
        vars(settings)[self._name] = value
        return value


class Settings:
    """The settings of one runtime. Each is read from the environment when it is first needed."""

    driver = _Setting("NPURT_DRIVER", str.lower, "cpu")
    check = _Setting[bool | None]("NPURT_CHECK", parse_bool, None)
    trace = _Setting[str | None]("NPURT_TRACE", _path, None)
    timeout = _Setting("NPURT_TIMEOUT", parse_seconds, DEFAULT_TIMEOUT)
    alloc_conf = _Setting[str | None]("NPURT_ALLOC_CONF", str, None)
    cpu_devices = _Setting("NPURT_CPU_DEVICES", _device_count, 8)
    cpu_memory = _Setting("NPURT_CPU_MEMORY", _device_memory, 32 << 30)
    cpu_chip = _Setting("NPURT_CPU_CHIP", _choice("generic", "a2", "a3", "950"), "generic")
    cpu_transport = _Setting[str | None]("NPURT_CPU_TRANSPORT", _choice("direct", "mpi"), None)
    acl_library_path = _Setting[str | None]("NPURT_ACL_LIBRARY_PATH", str, None)

    @classmethod
    def variables(cls) -> dict[str, str]:
        """Map each setting's name to its environment variable."""
        return {name: value.variable for name, value in vars(cls).items() if isinstance(value, _Setting)}

    def warn_of_misspellings(self) -> None:
        """Only near misses warn, since a plug-in driver may have variables of its own."""
        known = self.variables().values()
        for name in [name for name in os.environ if name.upper().startswith("NPURT_") and name not in known]:
            import difflib

            for meant in difflib.get_close_matches(name.upper(), known, 1, 0.88):
                warnings.warn(f"{name} is not a setting of npurt; did you mean {meant}?", ConfigWarning, stacklevel=2)

    def allocator_string(self) -> tuple[str, str]:
        """Return the variable that configures the allocators, and its text."""
        if self.alloc_conf is not None or "NPURT_ALLOC_CONF" in os.environ:
            return "NPURT_ALLOC_CONF", self.alloc_conf or ""
        present = [name for name in ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF") if name in os.environ]
        if len(present) == 2:
            raise ConfigError(f"{present[0]} and {present[1]} are both set, which torch_npu refuses; unset one")
        return (present[0], os.environ[present[0]]) if present else ("NPURT_ALLOC_CONF", "")

    def visible_devices(self, count: int) -> list[int]:
        """Return which of `count` physical devices `ASCEND_RT_VISIBLE_DEVICES` shows, by Ascend's rules."""
        text = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        if text is None:
            return list(range(count))
        setting = f"ASCEND_RT_VISIBLE_DEVICES={text!r}"
        visible: list[int] = []
        for token in text.removesuffix(",").split(",") if text else ():
            if not re.fullmatch(r"\d{1,9}", token, re.ASCII) or int(token) >= count:
                warnings.warn(
                    f"{setting}: Ascend stops reading at {token!r} and sees {len(visible)} device(s), as npurt "
                    f"does; list numbers below {count}, separated by commas without spaces",
                    ConfigWarning,
                    stacklevel=2,
                )
                break
            visible.append(int(token))
        if visible != sorted(set(visible)):
            wanted = ",".join(map(str, sorted(set(visible))))
            raise ConfigError(f"{setting}: Ascend needs ascending numbers without repeats; write {wanted}")
        return visible
