"""Choosing a runtime's observers from its settings."""

from __future__ import annotations

from npurt.engine._observer import Observer
from npurt.engine._runtime import Runtime


def observers(runtime: Runtime) -> list[Observer]:
    settings = runtime.settings
    chosen: list[Observer] = []
    if settings.driver == "cpu" if settings.check is None else settings.check:
        from npurt.debug.checker._checker import Checker

        chosen.append(Checker())
    if settings.trace is not None:
        from npurt.debug.trace._tracer import Tracer

        chosen.append(Tracer(settings.trace))
    return chosen
