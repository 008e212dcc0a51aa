"""Running something at each point of a call at which CPython could run a signal handler or a finalizer."""

import itertools
import sys

from npurt.testing import fresh_runtime


class Interrupter:
    """Runs `action` at the nth function entry or return from C within the next call that it is given."""

    def __init__(self, point, action):
        self.remaining = point
        self._action = action

    def __call__(self, function, *args, **kwargs):
        unraisable_hook, sys.unraisablehook = sys.unraisablehook, lambda details: None  # for an interrupted finalizer
        profile = self._profile  # CPython 3.11 can call it after dropping its own reference
        try:
            sys.setprofile(profile)
            return function(*args, **kwargs)
        except KeyboardInterrupt:
            return None
        finally:
            sys.setprofile(None)
            sys.unraisablehook = unraisable_hook

    def _profile(self, frame, event, argument):
        if event == "call" and sys.version_info < (3, 11) and frame.f_lasti >= 0:
            return  # raising here would end the resumed generator without its `finally`, which a signal never does
        if event == "c_return" and sys.version_info >= (3, 14) and argument.__name__ == "__enter__":
            return  # `with` now reports this call, and only a bug in 3.14 runs a handler between it and the block
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self.remaining -= 1
            if self.remaining == 0:
                self._action()


def press_ctrl_c():
    raise KeyboardInterrupt


def at_every_point(trial, action=press_ctrl_c, **settings):
    """Call `trial(interrupted)` once for each point of the calls that it makes through `interrupted`.

    All trials share one fresh runtime, so what one of them leaves behind shows in the next.
    """
    with fresh_runtime(**{"check": True, "cpu_memory": "256MiB", "timeout": 20} | settings):
        for point in itertools.count(1):
            interrupted = Interrupter(point, action)
            trial(interrupted)
            if interrupted.remaining > 0:
                assert point > 5, "the trial interrupted next to nothing"
                return
