"""The fixture that builds the stand-in for CANN."""

import functools
import shutil
from pathlib import Path

import pytest

from support import need_module, require, run

SOURCES = Path(__file__).parent / "drivers/acl/standin"
RUNTIME = "../../standin/state ../../standin/queue ../../standin/numbers core streams callbacks memory graphs"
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
