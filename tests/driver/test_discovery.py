"""Finding and loading drivers."""

import pytest

import npurt
from npurt.testing import fresh_runtime


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("import no_such_module", "no_such_module"),
        ("class Driver: seam_version = 0", "seam_version 0"),
    ],
)
def test_a_driver_that_cannot_load_says_why(tmp_path, monkeypatch, source, text):
    name = f"broken_{len(source)}"
    (tmp_path / f"{name}.py").write_text(source)
    (metadata := tmp_path / "broken-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[npurt.drivers]\nbroken = {name}:Driver\n")
    monkeypatch.syspath_prepend(tmp_path)
    with fresh_runtime(driver="broken"), pytest.raises(npurt.DriverError, match=text):
        npurt.device_count()
