"""Finding drivers by their entry points."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from npurt.config import Settings
from npurt.driver._interface import SEAM_VERSION, Driver
from npurt.errors import ConfigError, DriverError, NpurtError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def _entry_points() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points  # slow to import, and not needed before first use

    return {point.name.lower(): point for point in entry_points(group="npurt.drivers")}


def _entry_point(name: str) -> EntryPoint:
    points = _entry_points()
    if name not in points:
        known = ", ".join(sorted(points)) or "none, so npurt is not installed: run `pip install .` in its folder"
        raise ConfigError(f"NPURT_DRIVER={name!r} names no installed driver; the known ones are: {known}")
    return points[name]


def driver_names() -> list[str]:
    """List the installed drivers, without loading any.

    Returns:
        The names in the entry-point group `npurt.drivers`, in lower case and sorted.
    """
    return sorted(_entry_points())


def load_driver_class(name: str) -> type[Driver]:
    """Import a driver without starting it, to read its class attributes. It waits for no device.

    Args:
        name: One of `driver_names()`.
    Returns:
        The driver's class.
    Raises:
        ConfigError: No installed driver has that name.
        DriverError: The driver cannot be imported, or declares another `seam_version`.
    """
    point = _entry_point(name)
    with _loading(name, point):
        return _import_class(name, point)


def load_driver(name: str, settings: Settings) -> Driver:
    """Import and start a driver, blocking until its constructor returns. There is no fallback to another driver.

    Args:
        name: One of `driver_names()`.
        settings: The settings to pass to the driver's constructor.
    Returns:
        A new instance of the driver, which the caller must close.
    Raises:
        ConfigError: No installed driver has that name.
        DriverError: The driver cannot be imported, declares another `seam_version`, or cannot work here.
    """
    point = _entry_point(name)
    with _loading(name, point):
        return _import_class(name, point)(settings)


def _import_class(name: str, point: EntryPoint) -> type[Driver]:
    driver_class: type[Driver] = point.load()
    version = getattr(driver_class, "seam_version", None)
    if version != SEAM_VERSION:
        raise DriverError(
            f"driver {name!r} cannot load: it declares seam_version {version}, but this npurt has "
            f"{SEAM_VERSION}; install a release of the driver that matches"
        )
    return driver_class


@contextmanager
def _loading(name: str, point: EntryPoint) -> Iterator[None]:
    """Turn whatever a driver's own code raises into an error that names the driver."""
    try:
        yield
    except NpurtError:
        raise
    except Exception as error:
        raise DriverError(f"driver {name!r} ({point.value}) cannot load: {type(error).__name__}: {error}") from error
