"""The program that `npurt run` starts for each rank. It runs the user's script as `python` would, or becomes
another program.

Usage: `python _rank_wrapper.py REPORT_FD {script,module,program} TARGET [ARGUMENT...]`

It is run by path and imports only the standard library, so that the script is the first to import anything else.
That is why it looks for npurt in `sys.modules`.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import runpy
import sys
import threading
import traceback
from types import ModuleType, TracebackType


def _die_with_launcher(report_fd: int) -> None:
    """Exit as soon as the launcher has ended. The launcher never writes to the socket, so the read waits for that."""
    with contextlib.suppress(OSError):
        os.read(report_fd, 1)
    os._exit(1)


def _fail_on_lost_errors(pid: int) -> None:
    """Exit with status 1 if queued work failed and nobody waited for it. A forked child is left alone.

    An exit hook can change the exit status only by `os._exit`, which does not flush.
    """
    if os.getpid() == pid and getattr(sys.modules.get("npurt.engine"), "lost_at_exit", None):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _become(program: str, arguments: list[str]) -> None:
    """Replace this process by another program. No thread survives that, so Linux has to end it with the launcher."""
    import ctypes
    import signal

    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, ctypes.c_ulong(signal.SIGKILL))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(program, [program, *arguments])


def _main(report_fd: int, kind: str, target: str, arguments: list[str]) -> None:
    wrappers = (globals(), vars(runpy))  # not by `__file__`, which Python 3.14 deletes before it calls the hook

    def report(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        """Hand the traceback to the launcher, which prints causes before their consequences."""
        while frames is not None and any(frames.tb_frame.f_globals is each for each in wrappers):
            frames = frames.tb_next
        is_consequence = isinstance(error, getattr(sys.modules.get("npurt"), "PeerError", ()))
        text = f"{is_consequence:d}" + "".join(traceback.format_exception(kind, error, frames))
        with open(report_fd, "wb", closefd=False) as stream:
            stream.write(text.encode(errors="backslashreplace"))

    os.set_inheritable(report_fd, False)
    if kind == "program":
        _become(target, arguments)
    threading.Thread(target=_die_with_launcher, args=(report_fd,), name="npurt parent watcher", daemon=True).start()
    atexit.register(_fail_on_lost_errors, os.getpid())  # registered first, so it runs last
    sys.excepthook = report
    # Whole lines, which no other rank's output can cut, and which are not lost if the rank is stopped.
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    sys.argv = [target, *arguments]
    if kind == "module":
        sys.path[0] = os.getcwd()
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        # Unlike runpy's, this module stays `__main__` for threads and exit hooks that outlive its top level.
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = os.path.abspath(target)
        with open(target, "rb") as file:
            code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
        exec(code, vars(main))


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:])
