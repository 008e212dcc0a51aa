"""Beginnings of programs that run on the stand-in for the GPUs."""

from standin_programs import HELPERS

PRELUDE = f"""{HELPERS}
    import ctypes, glob
    gpu = ctypes.CDLL(glob.glob(os.environ["NPURT_GPU_LIBRARY_PATH"] + "/*")[0])
    gpu.standin_end_log.restype = gpu.standin_failed_call.restype = ctypes.c_char_p
"""
"""Gives the stand-in's own functions as `gpu`."""

WITHOUT_REAL_WHEELS = """
    import types, npurt_gpu._library
    others = [folder for folder in sys.path if not os.path.basename(folder).endswith("-packages")]
    npurt_gpu._library.sys = types.SimpleNamespace(path=others, prefix="")
"""
"""Hides the vendors' libraries that the tests' own environment may have, as it does beside a PyTorch for GPUs."""


def two_ranks(timeout):
    """Make `comm` and its `peer`. The timeout is shortened only afterwards, so that a slow machine can still join."""
    return f"""{PRELUDE}
    from concurrent.futures import ThreadPoolExecutor
    info, pool = npurt.RootInfo.create(), ThreadPoolExecutor(1)
    joining = pool.submit(npurt.Communicator, info, rank=1, size=2, device=1)
    comm, peer = npurt.Communicator(info, rank=0, size=2, device=0), joining.result()
    device, x = comm.device, comm.device.zeros(4)
    comm._state.handle._member = comm._state.handle._member._replace(timeout={timeout})
"""
