import pytest

from support import PYTHON, run_cleanly


@pytest.fixture(params=["cuda", "hip"])
def driver(request):
    return request.param


@pytest.fixture
def run_on_gpu(gpu_standin, script, tmp_path):
    """Run a program on the stand-in and return its lines. It must misuse nothing and, by default, leak nothing."""

    def run(source, driver="cuda", *, leaks=False, without=(), **variables):
        report = tmp_path / "report"
        output = run_cleanly(PYTHON, script(source), **gpu_standin(driver, without), STANDIN_REPORT=report, **variables)
        assert report.read_text().endswith(", 0 misuses\n" if leaks else "0 live, 0 misuses\n"), report.read_text()
        return output.splitlines()

    return run
