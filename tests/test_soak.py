from support import PYTHON, ROOT, need_module, run_cleanly


def test_random_operations_stay_right_and_flat():
    assert run_cleanly(PYTHON, ROOT / "tests/soak.py", "endure", "--seconds", 0).count("100 rounds, all right") == 3


def test_random_faults_end_their_jobs():
    assert "no wrong result" in run_cleanly(PYTHON, ROOT / "tests/soak.py", "faults", "--jobs", 6)


def test_a_torch_program_endures():
    need_module("torch")
    output = run_cleanly(PYTHON, ROOT / "tests/soak.py", "endure", "--seconds", 0, "--torch")
    assert output.count("40 rounds, all right") == 3
