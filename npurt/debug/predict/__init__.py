"""Estimating a recorded trace's timeline on modelled hardware. Internal: `npurt predict` is the interface.

`_recording` reads the operations and `_dependencies` links them into a graph of tasks, whose times `_model` takes from
a chip's `_profile`. `_schedule` runs that graph, and `_prediction` sums up the result.
"""

from npurt.debug.predict._prediction import Prediction, predict
from npurt.debug.predict._profile import Profile, chip_names, load_profile
from npurt.debug.predict._units import parse_duration, parse_rate

__all__ = ["Prediction", "Profile", "chip_names", "load_profile", "parse_duration", "parse_rate", "predict"]
