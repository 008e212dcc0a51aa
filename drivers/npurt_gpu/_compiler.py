"""Compiling the driver's kernels at first use, with NVRTC or hiprtc."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from npurt.errors import DriverError
from npurt_gpu._library import Gpu

_FOLDER = Path(__file__).parent


def argument_declarations() -> str:
    """Return the C declarations of the kernels' arguments."""
    return (_FOLDER / "kernels.h").read_text()


def compile_kernels(gpu: Gpu, options: Sequence[str]) -> bytes:
    """Return the kernels as an image for `ModuleLoadData`."""
    ffi, source = gpu.ffi, argument_declarations() + (_FOLDER / "kernels.cu").read_text()
    program = ffi.new("address *")

    def fetch(function: str) -> bytes:
        gpu.call(f"{function}Size", program[0], size := ffi.new("size_t *"))
        gpu.call(function, program[0], result := ffi.new("char[]", size[0] + 1))
        return bytes(ffi.buffer(result, size[0]))

    gpu.call("CreateProgram", program, source.encode(), b"npurt_kernels.cu", 0, 0, 0)
    try:
        texts = [ffi.new("char[]", option.encode()) for option in options]
        try:
            gpu.call("CompileProgram", program[0], len(texts), ffi.new("const char *[]", texts))
        except DriverError as error:
            log = fetch("GetProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            advice = "npurt's kernels need a compiler that knows this GPU; name its folder in NPURT_GPU_LIBRARY_PATH"
            raise DriverError(
                f"{error} for {' '.join(options)}: {log}\n{advice}", call=error.call, code=error.code
            ) from None
        return fetch("GetCUBIN")
    finally:
        gpu.call("DestroyProgram", program)
