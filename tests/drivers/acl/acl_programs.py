"""Beginnings of programs that run on the stand-in."""

import standin_programs

PRELUDE = """
    import ctypes, glob
    def library(*names):
        folder = os.environ["NPURT_ACL_LIBRARY_PATH"]
        return next(ctypes.CDLL(path) for name in names for path in glob.glob(f"{folder}/lib{name}.so"))
    acl = library("acl_rt", "ascendcl")
    acl.standin_end_log.restype = ctypes.c_char_p
"""
"""Gives the stand-in's own functions as `acl`."""

HELPERS = PRELUDE + standin_programs.HELPERS


def two_ranks(timeout, *, is_connected=True):
    """Make `comm` and its `peer`. Connected, they have links for small all-reduces, barriers and transfers.

    The timeout is shortened only afterwards, so that a slow machine cannot fail the set-up.
    """
    return f"""{HELPERS}
    from concurrent.futures import ThreadPoolExecutor
    info, pool = npurt.RootInfo.create(), ThreadPoolExecutor(1)
    def on_both(function):
        theirs = pool.submit(function, peer)
        function(comm), theirs.result()
    joining = pool.submit(npurt.Communicator, info, rank=1, size=2, device=1)
    comm, peer = npurt.Communicator(info, rank=0, size=2, device=0), joining.result()
    device, x = comm.device, comm.device.zeros(4)
    if {is_connected}:
        on_both(lambda c: ((c.recv if c.rank else c.send)(c.device.zeros(1), 1 - c.rank), c.barrier()))
    comm._state.handle._member = comm._state.handle._member._replace(timeout={timeout})
"""
