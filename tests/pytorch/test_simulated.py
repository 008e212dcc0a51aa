"""Runs each file of `simulated/` in a process that has torch_npu, which cannot be unloaded again."""

from pathlib import Path

import pytest

from support import NPURT, ROOT, need_module, run

FILES = sorted((Path(__file__).parent / "simulated").glob("test_*.py"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem.removeprefix("test_"))
def test_under_the_simulator(path):
    need_module("torch")
    run(*NPURT, "simulate", "pytest", "-q", path, cwd=ROOT, OMP_NUM_THREADS=1)
