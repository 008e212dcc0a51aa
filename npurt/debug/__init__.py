"""The race checker's controls. `NPURT_CHECK` turns the checker on and off, and `NPURT_TRACE` the timeline."""

from npurt._public import publish as _publish
from npurt.debug._annotate import annotate
from npurt.debug.checker import suppress

__all__ = ["annotate", "suppress"]

_publish(__name__)
