"""The fixtures that build the stand-ins for the vendors' libraries."""

import functools
import shutil
from pathlib import Path

import pytest

from support import ROOT, need_module, require, run

SOURCES = Path(__file__).parent / "drivers/acl/standin"
NEUTRAL = "../../standin/lock ../../standin/state ../../standin/queue ../../standin/numbers"
RUNTIME = f"{NEUTRAL} core streams callbacks memory graphs"
COLLECTIVES = "../../standin/exchange collectives"
LAYOUTS = {  # each library's sources, in link order
    81: {
        "ascendcl": RUNTIME,
        "nnopbase": "tensors",
        "opapi": "operators matmul",
        "hccl": f"communicators {COLLECTIVES}",
    },
    85: {
        "acl_rt": RUNTIME,
        "nnopbase": "tensors",
        "opapi_math": "operators",
        "opapi_nn": "matmul",
        "hcomm": "communicators",
        "hccl": COLLECTIVES,
    },
}


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """Build the stand-in as one release of CANN, and return the variables that select it.

    A build that `is_minimal` has only the calls in `required-calls.txt`, which are all that the driver may insist on.
    """
    need_module("cffi")
    require(shutil.which("cc"), "there is no C compiler for the stand-in of CANN")

    @functools.cache
    def build(release, is_minimal=False):
        folder, links = tmp_path_factory.mktemp(f"cann{release}"), []
        if is_minimal:
            required = "".join(f"{name};" for name in (SOURCES / "required-calls.txt").read_text().split())
            (folder / "exports").write_text(f"{{ global: {required} *; local: acl*; Hccl*; }};")
            links.append(f"-Wl,--version-script={folder / 'exports'}")
        for name, sources in LAYOUTS[release].items():
            files = [SOURCES / f"{source}.c" for source in sources.split()]
            flags = f"-shared -fPIC -O1 -Wall -Werror -pthread -DRELEASE={release} -Wl,-soname,lib{name}.so".split()
            run(
                "cc", *flags, *files, "-o", folder / f"lib{name}.so", f"-L{folder}", "-Wl,-rpath,$ORIGIN", *links, "-lm"
            )
            links.append(f"-l{name}")
        return {"NPURT_DRIVER": "acl", "NPURT_ACL_LIBRARY_PATH": folder}

    return build


GPU_SOURCES = Path(__file__).parent / "drivers/gpu/standin"
GPU_FILES = {
    "cuda": "libcuda.so.1 libnvrtc.so.13 libnccl.so.2 libcublas.so.13",
    "hip": "libamdhip64.so.7 libhiprtc.so.7 librccl.so.1 libhipblas.so.3",
}


@pytest.fixture(scope="session")
def gpu_standin(tmp_path_factory):
    """Return a function that gives the variables which select the stand-in for CUDA or HIP, `without` some files."""
    need_module("cffi")
    require(shutil.which("cc") and shutil.which("c++"), "there is no C and C++ compiler for the stand-in of the GPUs")
    library = tmp_path_factory.mktemp("gpu") / "standin.so"
    names = f"{NEUTRAL} ../../standin/exchange core streams memory modules blas nccl".split()
    flags = ["-fPIC", "-Wall", "-Werror", "-ffp-contract=off", f"-I{ROOT / 'drivers/npurt_gpu'}"]
    run("c++", *flags, "-O2", "-c", GPU_SOURCES / "kernels.cpp", "-o", kernels := library.with_name("kernels.o"))
    sources = [GPU_SOURCES / f"{name}.c" for name in names]
    run("cc", *flags, "-O1", "-shared", "-pthread", "-Wl,-Bsymbolic", *sources, kernels, "-o", library, "-lm")

    @functools.cache
    def install(driver, without=()):
        folder = tmp_path_factory.mktemp(driver)
        for name in set(GPU_FILES[driver].split()) - set(without):
            (folder / name).symlink_to(library)
        return {"NPURT_DRIVER": driver, "NPURT_GPU_LIBRARY_PATH": folder}

    return install
