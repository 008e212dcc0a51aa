"""`sendrecv_overlap.py` is run under every launcher in `comm/test_launchers.py`."""

import pytest

from support import NPURT, PYTHON, ROOT, need_module, run_cleanly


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


def test_the_afd_example_matches_the_closed_form_and_finds_the_best_ratio(tmp_path):
    need_module("matplotlib")
    *table, best, _ = run_cleanly(PYTHON, ROOT / "examples/afd_ratio.py", cwd=tmp_path).splitlines()
    for sessions, row in enumerate(table[1:], 1):
        expected = [min(1, count * 400 / (400 + 200 * sessions + 2 * 150), 2 / sessions) for count in (1, 2, 3, 4)]
        assert [float(cell) for cell in row.split()[3:]] == pytest.approx(expected, rel=0.02)
    assert len(table) == 4 and best == "Best: A:F = 2:1 with 3 micro-batches"
    assert (tmp_path / "afd_ratio.png").read_bytes().startswith(b"\x89PNG")
