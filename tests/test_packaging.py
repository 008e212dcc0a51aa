"""A user's ways in: a wheel, and a git address. Each needs a package index."""

import shutil
import zipfile

import pytest

from support import PYTHON, ROOT, require, run, run_cleanly


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_fresh_install_runs_the_example_from_elsewhere(tmp_path, way):
    if way == "wheel":
        run(PYTHON, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT)
        (source,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(source) as wheel:
            data = {"npurt/py.typed", "npurt/testing/conformance/pytest.ini", "npurt/debug/predict/chips/a3.json"}
            assert data | {"npurt_acl/hccl.h", "npurt_gpu/kernels.h", "npurt_gpu/kernels.cu"} <= set(wheel.namelist())
            site = [path for path in (ROOT / "npurt/pytorch/site").rglob("*") if "__pycache__" not in path.parts]
            assert {str(path.relative_to(ROOT)) for path in site if path.is_file()} <= set(wheel.namelist())
    else:
        require(shutil.which("git") and (ROOT / ".git").exists(), "this is not a git checkout")
        source = f"git+file://{ROOT}"
    run(PYTHON, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(PYTHON, "-m", "pip", "--python", python, "install", "--no-compile", source)
    shutil.copy(ROOT / "examples/allreduce.py", tmp_path)
    assert run_cleanly(python, "allreduce.py", cwd=tmp_path).count("0 8 16 24 32 40 48 56") == 8
    assert "No module named 'torch_npu'" in run(python, "-c", "import torch_npu", status=1, cwd=tmp_path).stderr
    assert "torch" not in run(PYTHON, "-m", "pip", "--python", python, "freeze").stdout
    refusal = run(tmp_path / "venv/bin/npurt", "simulate", "allreduce.py", status=1, cwd=tmp_path).stderr
    assert "has no torch and no cffi" in refusal
