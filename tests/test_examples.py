"""`sendrecv_overlap.py` is run under every launcher in `comm/test_launchers.py`."""

import pytest

from support import NPURT, PYTHON, ROOT, run_cleanly


@pytest.mark.parametrize(
    ("command", "name", "text", "count"),
    [
        ((PYTHON,), "allreduce", ": 0 8 16 24 32 40 48 56\n", 8),
        ((PYTHON,), "afd_moe", "bit for bit", 4),
        ((PYTHON,), "decode_graph", "6 replays on 2 ranks match NumPy", 1),
        ((PYTHON,), "data_parallel", "4 ranks match 1 rank", 1),
        ((*NPURT, "run", "-n", 3), "pipeline", "3 stage(s) match NumPy", 1),
    ],
)
def test_an_example(command, name, text, count):
    assert run_cleanly(*command, ROOT / f"examples/{name}.py").count(text) == count
