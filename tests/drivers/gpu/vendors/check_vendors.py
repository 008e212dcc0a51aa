"""The GPU drivers against the vendors' own headers, libraries and compilers, with no GPU. `.ci/gpu` runs it.

That script installs them into the folder that GPU_VENDORS names.
"""

import os
import re
from pathlib import Path

import pytest

from npurt_gpu._calls import CONSTANTS, FUNCTIONS, TYPES
from support import PYTHON, assert_names, run, run_cleanly

VENDORS = Path(os.environ["GPU_VENDORS"])
WHEELS = VENDORS / "wheels"
BINDINGS = WHEELS / "rocm/bindings"
RUNTIMES = {"cuda": VENDORS / "compat/cuda-compat", "hip": VENDORS / "hip/lib"}
NEWER_LIBSTDCXX = {"LD_PRELOAD": RUNTIMES["hip"] / "libstdc++.so.6"}
"""conda's HIP needs it, and NumPy would load the system's first."""
INCLUDES = [WHEELS / "nvidia/cu13/include", WHEELS / "nvidia/nccl/include", VENDORS / "debian/usr/include"]
CUDA_HEADERS = {"runtime": "cuda.h", "compiler": "nvrtc.h", "collectives": "nccl.h", "BLAS": "cublas_v2.h"}
HIP_HEADERS = {"runtime": "hip/hip_runtime_api.h", "compiler": "hip/hiprtc.h"}
HIP_MODULES = {"runtime": "hip", "compiler": "hiprtc", "collectives": "rccl", "BLAS": "hipblas"}

COMPARISON = """
#include <cstddef>
#include <cstdint>
#include <type_traits>
template <class T> constexpr int kind = std::is_floating_point_v<T> ? 1 : std::is_class_v<T> ? 2 : 0;
template <class A, class B> constexpr bool passes_as() {
    if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {  // a result must have room
        using X = std::remove_pointer_t<A>;
        using Y = std::remove_pointer_t<B>;
        if constexpr (!std::is_class_v<Y> && !std::is_void_v<Y>) return passes_as<X, Y>();
    }
    return sizeof(A) == sizeof(B) && kind<A> == kind<B>;
}
template <class R, class... A, class S, class... B> constexpr bool agree(R (*)(A...), S (*)(B...)) {
    if constexpr (sizeof...(A) != sizeof...(B)) return false;
    else return passes_as<R, S>() && (passes_as<A, B>() && ...);
}
#define SAME_PLACE(ours, field, theirs, their_field) \\
    static_assert(offsetof(ours, field) == offsetof(theirs, their_field), #ours " " #field);
"""
LAYOUTS = {
    "runtime": """
        static_assert(sizeof(AllocationProperties) == sizeof(CUmemAllocationProp));
        static_assert(sizeof(AccessDescription) == sizeof(CUmemAccessDesc));
        SAME_PLACE(AllocationProperties, location, CUmemAllocationProp, location)
        SAME_PLACE(AccessDescription, flags, CUmemAccessDesc, flags)
        SAME_PLACE(Location, id, CUmemLocation, id)
    """,
    "collectives": """
        SAME_PLACE(CommConfig, magic, ncclConfig_t, magic)
        SAME_PLACE(CommConfig, version, ncclConfig_t, version)
        SAME_PLACE(CommConfig, blocking, ncclConfig_t, blocking)
    """,
}


def declared(driver, library):
    return {name: row for row in FUNCTIONS[library].values() if (name := getattr(row, driver))}


def constants(driver, library):
    return dict(filter(None, (getattr(row, driver) for row in CONSTANTS.get(library, {}).values())))


def compiler_errors(header, functions, values, extra=""):
    lines = [f"#include <{header}>", COMPARISON, TYPES, extra]
    for name, row in functions.items():
        ours = f"({row.result} (*)({row.parameters}))nullptr"
        lines.append(f"#ifdef {name}\n#error {name} stands for another symbol\n#endif")
        theirs = f"({OVERLOADED[name]}){name}" if name in OVERLOADED else name
        lines.append(f'static_assert(agree({ours}, {theirs}), "{name}");')
    lines += [f'static_assert({name} == {value}, "{name}");' for name, value in values.items()]
    flags = ["-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__", *(f"-I{folder}" for folder in INCLUDES)]
    result = run("c++", "-std=c++17", "-fsyntax-only", "-w", *flags, "-xc++", "-", stdin="\n".join(lines), status=None)
    return [line for line in result.stderr.splitlines() if "error" in line]


_MATRIX = "cudaDataType, int, long long"
OVERLOADED = {
    "cublasGemmStridedBatchedEx": "cublasStatus_t (*)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, "
    f"int, const void *, const void *, {_MATRIX}, const void *, {_MATRIX}, const void *, void *, {_MATRIX}, int, "
    "cublasComputeType_t, cublasGemmAlgo_t)"
}
"""The type of the exported function, where C++ has another of its name. The compiler checks that there is one."""


@pytest.mark.parametrize("library", CUDA_HEADERS)
def test_cudas_declarations_agree_with_its_headers(library):
    functions, values = declared("cuda", library), constants("cuda", library)
    assert compiler_errors(CUDA_HEADERS[library], functions, values, LAYOUTS.get(library, "")) == []


@pytest.mark.parametrize("library", HIP_HEADERS)
def test_hips_declarations_agree_with_the_headers_of_an_old_release(library):
    text = "".join(path.read_text() for path in INCLUDES[-1].glob("hip/*.h"))
    values = {name: value for name, value in constants("hip", library).items() if name in text}
    assert set(constants("hip", library)) - set(values) <= {"hipDeviceAttributeVirtualMemoryManagementSupported"}
    assert compiler_errors(HIP_HEADERS[library], declared("hip", library), values) == []


@pytest.mark.parametrize("parameters", ["address *", "address *, unsigned", "int *, size_t", "address *, double"])
def test_a_wrong_declaration_is_caught(parameters):
    row = FUNCTIONS["runtime"]["MemAlloc"]
    assert compiler_errors("cuda.h", {row.cuda: row._replace(parameters=parameters)}, {})
    assert compiler_errors("cuda.h", {"cuMemAlloc": row}, {})


def width(declaration, enums):
    """Return the size of a parameter, from its declaration in Cython or in the table."""
    if "*" in declaration:
        return 8
    kind = declaration.removeprefix("const ").strip()
    for pattern, size in (("unsigned char", 1), ("unsigned short", 2), (r"(unsigned )?long|size_t|int64_t|address", 8)):
        if re.match(pattern, kind):
            return size
    first = kind.split()[0]
    return 128 if first.endswith("UniqueId") else 4 if first in {"int", "unsigned", *enums} else 8  # else a handle


@pytest.mark.parametrize("library", HIP_MODULES)
def test_hips_declarations_agree_with_amds_bindings_of_a_new_release(library):
    texts = {name: (BINDINGS / f"cy{name}.pxd").read_text() for name in HIP_MODULES.values()}
    enums = set(re.findall(r"(?:cdef|ctypedef) enum (\w+)", "".join(texts.values())))
    for name, row in declared("hip", library).items():
        theirs = re.search(rf"^cdef .*\b{name}\((.*)\)", texts[HIP_MODULES[library]], re.MULTILINE)[1]
        widths = [
            [width(part, enums) for part in text.split(",") if part not in ("", "void")]
            for text in (theirs, row.parameters)
        ]
        assert widths[0] == widths[1], name
    program = f"""if True:
        import enum, importlib
        modules = [importlib.import_module(f"rocm.bindings.{{name}}") for name in {list(HIP_MODULES.values())}]
        kinds = [kind for module in modules for kind in vars(module).values() if isinstance(kind, enum.EnumMeta)]
        known = {{name: int(value) for kind in kinds for name, value in kind.__members__.items()}} | vars(modules[0])
        print({{name: int(known[name]) for name in {list(constants("hip", library))}}})
    """
    assert run_cleanly(PYTHON, "-c", program, PYTHONPATH=WHEELS) == f"{constants('hip', library)}\n"


def on_real_libraries(driver, source):
    program = f"""if True:
        from npurt_gpu._calls import FUNCTIONS
        from npurt_gpu._compiler import compile_kernels
        from npurt_gpu._{driver} import {driver.capitalize()}
        gpu = {driver.capitalize()}({str(RUNTIMES[driver])!r})
        {source}
    """
    return run(PYTHON, "-c", program, PYTHONPATH=WHEELS, NCCL_SOCKET_IFNAME="lo", **NEWER_LIBSTDCXX).stdout


@pytest.mark.parametrize(("driver", "libraries"), [("cuda", list(FUNCTIONS)), ("hip", ["runtime", "compiler"])])
def test_the_real_libraries_are_found_and_export_every_function(driver, libraries):
    keys = [key for library in libraries for key, row in FUNCTIONS[library].items() if getattr(row, driver)]
    assert on_real_libraries(driver, f"print([key for key in {keys} if not gpu.has(key)])") == "[]\n"


@pytest.mark.parametrize(
    ("driver", "folder", "text"),
    [
        ("cuda", RUNTIMES["cuda"], "sees no GPU"),
        ("hip", RUNTIMES["hip"], "sees no GPU"),
        ("cuda", VENDORS / "stub/named", "is a stub"),
        ("hip", VENDORS / "nowhere", "Install ROCm"),
    ],
)
def test_without_a_device_the_error_says_so(driver, folder, text):
    variables = {"NPURT_DRIVER": driver, "NPURT_GPU_LIBRARY_PATH": folder, **NEWER_LIBSTDCXX}
    assert_names(run(PYTHON, "-c", "import npurt; npurt.Device(0)", status=1, **variables).stderr, "DriverError", text)


def test_the_real_nccl_makes_a_root_info_and_explains_a_failure():
    source = """gpu.check_collectives(); from npurt_gpu._nccl import create_unique_id; print(len(create_unique_id(gpu)))
        print(gpu.error("CommAbort", gpu.function("GroupEnd")()), gpu.error_name(gpu.c.NOT_READY))"""
    assert_names(on_real_libraries("cuda", source), "128\n", "returned 5, invalid usage", "CUDA_ERROR_NOT_READY")


@pytest.mark.parametrize(
    ("driver", "options"),
    [("cuda", ["--fmad=false", f"--gpu-architecture=sm_{number}"]) for number in (75, 90, 120)]
    + [("hip", ["-ffp-contract=off", f"--offload-arch=gfx{number}"]) for number in ("906", "90a", "942", "1100")],
)
def test_the_real_compilers_take_the_kernels(driver, options):
    source = (
        f"image = compile_kernels(gpu, {options}); print(image[:4], b'npurt_copy' in image, b'npurt_elem' in image)"
    )
    assert on_real_libraries(driver, source) == "b'\\x7fELF' True True\n"
