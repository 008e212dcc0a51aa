"""Every setting of npurt: its environment variable, its default and how its text is read. Nothing here blocks."""

from __future__ import annotations

import math
import os
import re
import time
import warnings
from collections.abc import Callable
from typing import Generic, Literal, TypeVar, overload

from npurt.errors import ConfigError, ConfigWarning

__all__ = ["DEFAULT_TIMEOUT", "Settings", "format_size", "parse_bool", "parse_seconds", "parse_size"]

_T = TypeVar("_T")

# These are compiled at first use, which most programs never reach, to keep `import npurt` fast.
_SIZE = r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:([kmgt])(?:i?b?)|b|bytes?)?"
_DURATION = r"(.*?)\s*(ms|s|sec|seconds?|m|min|minutes?|h|hours?)?"

DEFAULT_TIMEOUT = 600.0
"""How many seconds a communication may wait for a peer, unless `NPURT_TIMEOUT` says otherwise."""
_MAX_DEVICES = 1024
_JOB_START = "_NPURT_JOB_START"
_ONLY_RANK = "_NPURT_ONLY_RANK"
_IMPORTED_AT = time.time()


def job_start() -> float:
    """Return the Unix time at which this job began: when its launcher, or else this process, imported npurt."""
    return float(os.environ.get(_JOB_START, _IMPORTED_AT))


def job_environment(*, has_only_rank: bool = False) -> dict[str, str]:
    """Return the variables that make a child process part of this job."""
    return {_JOB_START: repr(job_start())} | ({_ONLY_RANK: "1"} if has_only_rank else {})


def is_only_rank() -> bool:
    """Return whether `--only-rank` started this process, so that the other ranks of its job do not exist."""
    return _ONLY_RANK in os.environ


def parse_bool(text: str) -> bool:
    """Read a switch.

    Args:
        text: `1`, `true`, `yes`, `y`, `on` or one of their opposites, in any letter case.
    Returns:
        Whether the switch is on.
    Raises:
        ValueError: The text is none of those words.
    """
    word = text.strip().lower()
    if word in ("1", "true", "yes", "on", "y"):
        return True
    if word in ("0", "false", "no", "off", "n"):
        return False
    raise ValueError("expected 1 or 0 (or true/false, yes/no, on/off)")


def parse_size(text: str) -> int:
    """Read a size.

    Args:
        text: A number with an optional unit, such as `4096`, `512M`, `8G` or `1.5 GiB`. Every unit is a power of
            1024, so `8GB` equals `8GiB`.
    Returns:
        The number of bytes, rounded down.
    Raises:
        ValueError: The text is not a size.
    """
    match = re.fullmatch(_SIZE, text.strip().lower().replace("_", ""), re.ASCII)
    if match is None:
        raise ValueError("expected a size such as 4096, 512M or 8GiB")
    whole, _, fraction = match[1].partition(".")
    scale: int = 1024 ** (" kmgt".index(match[2] or " "))
    return int(whole + fraction) * scale // int("1" + "0" * len(fraction))


def parse_seconds(text: str) -> float:
    """Read a duration.

    Args:
        text: A positive number with an optional unit, such as `30`, `2.5s`, `500ms`, `10min`, `1h` or `inf`.
    Returns:
        The number of seconds.
    Raises:
        ValueError: The text is not a positive duration.
    """
    match = re.fullmatch(_DURATION, " ".join(text.lower().split()), re.DOTALL)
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
    """Write a size the way PyTorch's allocator messages do.

    Args:
        nbytes: The number of bytes.
    Returns:
        Text such as "512 bytes" or "1.50 GiB".
    """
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


def _check_mode(text: str) -> bool | Literal["warn"]:
    try:
        return "warn" if text.lower() == "warn" else parse_bool(text)
    except ValueError as error:
        raise ValueError(f"{error}, or warn") from None


def _device_count(text: str) -> int:
    if not re.fullmatch(r"\+?\d{1,9}", text, re.ASCII) or not 1 <= int(text) <= _MAX_DEVICES:
        raise ValueError(f"expected a number of devices from 1 to {_MAX_DEVICES}")
    return int(text)


def _device_memory(text: str) -> int:
    nbytes = parse_size(text)
    if not 1 << 20 <= nbytes <= 1 << 40:
        raise ValueError(f"that is {format_size(nbytes)}; expected a size from 1MiB to 1TiB, such as 8GiB")
    return nbytes


def parse_trace_path(text: str) -> str | None:
    """Return the absolute path of the trace file, or `None` for a word that turns tracing off."""
    try:
        is_on = parse_bool(text)
    except ValueError:
        is_off = text.strip().lower() in ("", "none", "null", "disable", "disabled")
        return None if is_off else os.path.abspath(os.path.expanduser(text))
    if is_on:
        raise ValueError("expected the file to write the trace to, such as trace.json, or 0 for no trace")
    return None


class _Setting(Generic[_T]):
    """A descriptor for one variable, which is read at its first use and then kept. A blank value counts as unset."""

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
    """The settings of one runtime.

    Each attribute comes from the environment variable of the same name, in capitals after `NPURT_`. It is read when
    it is first needed, and then kept. Reading one raises `ConfigError` if its value is invalid.

    Attributes:
        driver: The name of the driver to load.
        check: Whether the race checker runs. `None` means on with a simulator, and off with other drivers. With
            "warn" it runs, and a race is a warning instead of an error.
        trace: The absolute path of the file to write a timeline to, or `None` for no timeline.
        timeout: How many seconds a communication may wait for a peer.
        alloc_conf: The allocators' options, or `None`. `allocator_string` also looks at PyTorch's variables.
        cpu_devices: The number of simulated devices.
        cpu_memory: The bytes of memory of each simulated device.
        cpu_chip: The chip whose limits the simulator enforces: "a2", "a3" or "950". "generic" only warns.
        cpu_transport: How simulated ranks exchange data: "direct", "mpi" or "gloo". `None` goes by the launcher.
        cpu_dry: Whether the simulator makes a dry run, in which arrays over 1 MiB hold no data.
        acl_library_path: Folders to search first for CANN's libraries, separated by colons, or `None`.
        gpu_library_path: The same for the libraries of the cuda and hip drivers.
    """

    driver = _Setting("NPURT_DRIVER", str.lower, "cpu")
    check = _Setting[bool | Literal["warn"] | None]("NPURT_CHECK", _check_mode, None)
    trace = _Setting[str | None]("NPURT_TRACE", parse_trace_path, None)
    timeout = _Setting("NPURT_TIMEOUT", parse_seconds, DEFAULT_TIMEOUT)
    alloc_conf = _Setting[str | None]("NPURT_ALLOC_CONF", str, None)
    cpu_devices = _Setting("NPURT_CPU_DEVICES", _device_count, 8)
    cpu_memory = _Setting("NPURT_CPU_MEMORY", _device_memory, 32 << 30)
    cpu_chip = _Setting("NPURT_CPU_CHIP", _choice("generic", "a2", "a3", "950"), "generic")
    cpu_transport = _Setting[str | None]("NPURT_CPU_TRANSPORT", _choice("direct", "mpi", "gloo"), None)
    cpu_dry = _Setting("NPURT_CPU_DRY", parse_bool, False)
    acl_library_path = _Setting[str | None]("NPURT_ACL_LIBRARY_PATH", str, None)
    gpu_library_path = _Setting[str | None]("NPURT_GPU_LIBRARY_PATH", str, None)

    @classmethod
    def variables(cls) -> dict[str, str]:
        """List the settings.

        Returns:
            The environment variable of each setting, by the name of its attribute.
        """
        return {name: value.variable for name, value in vars(cls).items() if isinstance(value, _Setting)}

    def warn_of_misspellings(self) -> None:
        """Issue a `ConfigWarning` for each `NPURT_` variable whose name is close to that of a setting.

        Other unknown names pass in silence, because a plug-in driver may have variables of its own.
        """
        known = self.variables().values()
        for name in [name for name in os.environ if name.upper().startswith("NPURT_") and name not in known]:
            import difflib

            for meant in difflib.get_close_matches(name.upper(), known, 1, 0.88):
                warnings.warn(f"{name} is not a setting of npurt; did you mean {meant}?", ConfigWarning, stacklevel=2)

    def allocator_string(self) -> tuple[str, str]:
        """Find the allocators' options: in `NPURT_ALLOC_CONF` if it is set, and otherwise in PyTorch's variables.

        Returns:
            The name of the variable, and its text. The text is empty if no variable is set.
        Raises:
            ConfigError: `PYTORCH_NPU_ALLOC_CONF` and `PYTORCH_ALLOC_CONF` are both set, and `NPURT_ALLOC_CONF` is not.
        """
        if self.alloc_conf is not None or "NPURT_ALLOC_CONF" in os.environ:
            return "NPURT_ALLOC_CONF", self.alloc_conf or ""
        present = [name for name in ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF") if name in os.environ]
        if len(present) == 2:
            raise ConfigError(f"{present[0]} and {present[1]} are both set, which torch_npu refuses; unset one")
        return (present[0], os.environ[present[0]]) if present else ("NPURT_ALLOC_CONF", "")

    def visible_devices(self, count: int) -> list[int]:
        """Apply `ASCEND_RT_VISIBLE_DEVICES` by Ascend's rules.

        Ascend stops reading at the first entry that is not a device's number. This does the same, and issues a
        `ConfigWarning`.

        Args:
            count: The number of physical devices.
        Returns:
            The physical indices of the visible devices, which are all of them if the variable is unset.
        Raises:
            ConfigError: The numbers repeat, or are not in ascending order.
        """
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
