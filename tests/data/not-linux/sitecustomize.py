"""Takes from each interpreter that has this folder on its path what macOS lacks, and gives it macOS's small limits."""

import errno
import mmap
import os
import resource
import socket

for module, names in (
    (socket, ["MSG_NOSIGNAL", "SO_PEERCRED"]),
    (os, ["memfd_create", "sched_getaffinity"]),
    (mmap, ["MADV_DONTDUMP", "MADV_REMOVE", "MADV_NOHUGEPAGE"]),
):
    for name in names if os.environ["_NPURT_CPU_POSIX"] else ():
        vars(module).pop(name, None)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

_initialize = socket.socket.__init__


def _initialize_as_macos_does(self, *args, **kwargs):
    _initialize(self, *args, **kwargs)
    if self.type == socket.SOCK_SEQPACKET:
        self.close()
        raise OSError(errno.EPROTONOSUPPORT, os.strerror(errno.EPROTONOSUPPORT))
    if len(args) > 1 and args[0] == socket.AF_UNIX:  # a new socket, and not one that was passed here
        self.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)


socket.socket.__init__ = _initialize_as_macos_does
