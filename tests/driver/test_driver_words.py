"""The core names no vendor and no driver: each driver supplies its own words, and one that has none gets plain ones."""

import ast
import re

import pytest

import npurt
from npurt.driver import CHIPS, Chip, driver_names
from npurt.testing import fresh_runtime
from support import NPURT, ROOT, assert_names, run, run_cleanly

HOLD_RELEASED_NAMES = {"config.py", "driver/_chips.py"}
"""`Settings` and `CHIPS` were released with the words of the first two drivers in them."""
SIMULATE_TORCH_NPU = {"pytorch/", "cli/_simulate.py"}
"""These are no part of the core: they stand for one vendor's package, on one driver."""
VENDOR_WORDS = re.compile(r"ascend(?!ing)|hccl|\bcann\b|npu-smi|NPURT_(CPU|ACL)_", re.IGNORECASE)
WORDY = """
from toy import ToyDriver

class WordyDriver(ToyDriver):
    is_simulator = True
    visible_devices_variable = "TOY_VISIBLE"
    device_count_variable = "TOY_COUNT"
    out_of_memory_advice = "buy a larger toy"
    variable_prefixes = ("TOY_",)
"""


def vendor_words_in(path):
    """Yield the strings that name a vendor, except documentation, and the comparisons with a driver's name."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    documentation = {node.value for node in nodes if isinstance(node, ast.Expr)}
    names = {repr(name) for name in driver_names()}
    for node in nodes:
        if isinstance(node, ast.Constant) and node not in documentation and VENDOR_WORDS.search(str(node.value)):
            yield node
        elif isinstance(node, ast.Compare) and "driver" in (text := ast.unparse(node)):
            yield from [node] * any(name in text for name in names)


def test_the_cores_logic_and_messages_name_no_vendor_and_no_driver():
    core = ROOT / "npurt"
    exempt = (*HOLD_RELEASED_NAMES, *SIMULATE_TORCH_NPU)
    paths = [path for path in core.rglob("*.py") if not path.relative_to(core).as_posix().startswith(exempt)]
    assert [f"{path}:{node.lineno}" for path in paths for node in vendor_words_in(path)] == []


@pytest.fixture
def plug_ins(tmp_path, monkeypatch):
    """Install the first release's tutorial driver as "toy", and one with words of its own as "wordy"."""
    (metadata := tmp_path / "npurt_toy-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: npurt-toy\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[npurt.drivers]\ntoy = toy:ToyDriver\nwordy = wordy:WordyDriver\n")
    (tmp_path / "wordy.py").write_text(WORDY)
    folders = [str(tmp_path), str(ROOT / "tests/data/release-0.1.0")]
    monkeypatch.setenv("PYTHONPATH", ":".join(folders))
    for folder in folders:
        monkeypatch.syspath_prepend(folder)


def messages_and_whether_checked(driver, **settings):
    with fresh_runtime(driver=driver, check=None, **settings):
        with pytest.raises(ValueError, match="there is no device 9") as missing:
            npurt.Device(9)
        with pytest.raises(npurt.OutOfMemoryError) as full:
            npurt.Device(0).empty(1 << 41, "uint8")
        return f"{missing.value}\n{full.value}", npurt.engine.current_runtime().services.is_checked


def test_the_simulator_keeps_its_advice():
    text, is_checked = messages_and_whether_checked("cpu", HCCL_BUFFSIZE=1)
    assert_names(text, "set NPURT_CPU_DEVICES=10, or check ASCEND_RT_VISIBLE_DEVICES", "with NPURT_CPU_MEMORY")
    assert is_checked


def test_a_plug_in_supplies_its_own_words(plug_ins):
    text, is_checked = messages_and_whether_checked("wordy", TOY_VISIBLE=0)
    assert_names(text, "set TOY_COUNT=10, or check TOY_VISIBLE", "or buy a larger toy.")
    assert is_checked and not VENDOR_WORDS.search(text)
    assert re.search(r"TOY_VISIBLE +3\n", run_cleanly(*NPURT, "info", NPURT_DRIVER="wordy", TOY_VISIBLE=3))
    assert "set TOY_COUNT=2" in run(*NPURT, "run", "-n", 2, "-m", "site", status=None, NPURT_DRIVER="wordy").stderr


def test_a_plug_in_without_words_gets_plain_ones(plug_ins):
    text, is_checked = messages_and_whether_checked("toy")
    assert "`npurt info` lists them" in text and not VENDOR_WORDS.search(text) and not is_checked
    assert "VISIBLE" not in run_cleanly(*NPURT, "info", NPURT_DRIVER="toy").partition("\nSettings")[2]
    with pytest.raises(TypeError, match="no setting 'TYO_COUNT'"), fresh_runtime(TYO_COUNT=1):
        pass


def test_only_the_known_chips_are_called_ascend():
    assert CHIPS["310p"].refusal("scatter", "int8") == "Ascend 310P has no scatter"
    assert Chip("Toy 9", {}, missing_operations={"scatter"}).refusal("scatter", "int8") == "Toy 9 has no scatter"
