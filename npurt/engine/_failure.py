"""A failure in queued work, kept until a wait raises it."""

from __future__ import annotations

import copy
import traceback
from typing import NamedTuple

from npurt.driver import Label, format_site
from npurt.engine._call_site import raising_site
from npurt.errors import CommError, DriverError, KernelError, NpurtError


class Failure(NamedTuple):
    label: Label
    stream: str
    cause: BaseException

    def to_error(self) -> NpurtError:
        """Return what the user sees: the cause together with the line that queued the work."""
        cause = self.cause
        queued = f"{self.label.name}, queued at {format_site(self.label.site)} on {self.stream}"
        error: NpurtError
        if isinstance(cause, CommError | DriverError):
            error = copy.copy(cause)
            error.args = (f"{cause}\n  in {queued}",)
            error.__cause__ = cause.__cause__
        else:
            site = raising_site(cause)
            where = "" if site is None else f" (at {format_site(site)})"
            error = KernelError(f"{queued}, raised {summarize_error(cause)}{where}")
            error.__cause__ = cause
        return error


def summarize_error(error: BaseException) -> str:
    """Return an exception's class and text, even if its `__str__` is broken."""
    return "".join(traceback.format_exception_only(type(error), error)).strip().removeprefix("npurt.errors.")
