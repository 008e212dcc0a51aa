"""Giving public objects the name of the module that users import them from."""

from __future__ import annotations

import inspect
import sys


def publish(module_name: str) -> None:
    """Set `__module__` on the classes and functions in a module's `__all__`.

    A pickle names an object's class by its `__module__`. If that were the private module that defines the class,
    moving the class would break the pickles that users have stored.
    """
    module = sys.modules[module_name]
    for name in module.__all__:
        value = getattr(module, name)
        is_definition = inspect.isclass(value) or inspect.isfunction(value)
        if is_definition and value.__module__.startswith("npurt.") and "._" in value.__module__:
            value.__module__ = module_name
