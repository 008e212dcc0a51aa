"""Choosing a runtime's observers from its settings. The engine cannot do it, since they live in a higher layer."""

from __future__ import annotations

from npurt.config import Settings
from npurt.engine import DryHostAccesses, Observer, Services


def choose_observers(settings: Settings, services: Services) -> list[Observer]:
    """Return the race checker, a dry run's observers and the tracer, if wanted. Each is imported only then."""
    observers: list[Observer] = []
    if services.is_checked:
        from npurt.debug.checker import Checker
        from npurt.debug.kernels import KernelChecker

        observers.append(Checker(only_warns=settings.check == "warn"))
        observers.append(KernelChecker())
    if services.is_dry:
        from npurt.debug.sizing import MemoryReport

        observers += [DryHostAccesses(), MemoryReport()]
    if settings.trace is not None:
        from npurt.debug.trace import Tracer

        observers.append(Tracer(settings.trace))
    return observers
