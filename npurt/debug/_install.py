"""Choosing a runtime's observers from its settings."""

from __future__ import annotations

from npurt.engine import Observer, Runtime


def observers(runtime: Runtime) -> list[Observer]:
    settings = runtime.settings
    chosen: list[Observer] = []
    if settings.driver == "cpu" if settings.check is None else settings.check:
        from npurt.debug.checker import Checker

        chosen.append(Checker())
    if settings.trace is not None:
        from npurt.debug.trace import Tracer

        chosen.append(Tracer(settings.trace))
    return chosen
