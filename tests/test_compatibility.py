"""What users wrote for an earlier release, or stored with it, works unchanged."""

import pickle
import pickletools
import re

import numpy as np
import pytest

import npurt
from npurt import afd, driver, errors
from npurt.config import Settings
from support import NPURT, ROOT, need_module, run_cleanly

RELEASE = ROOT / "tests/data/release-0.1.0"
ROOT_INFO = bytes.fromhex("6e7075727400014c853ef9036370757061796c6f6164")


def picklable_objects():
    """Return an instance of every public class that can be pickled."""
    float32 = np.dtype("float32")
    settings = Settings()
    assert settings.timeout == 600
    return [
        npurt.Device(1),
        npurt.RootInfo.from_bytes(ROOT_INFO),
        afd.ScheduleContext(*range(9), afd.AttentionFields(*range(5)), afd.FfnFields(*range(14))),
        afd.TokenBatch(*range(8)),
        settings,
        driver.Capability.WINDOWS,
        driver.CopyKind.DEVICE_TO_HOST,
        driver.DeviceInfo("toy", driver.Chip("A2", {"int8": frozenset({"sum"})})),
        driver.Label("add", ("program.py", 3, "main"), 7),
        driver.Membership(0, 2, 0, 5.0, None, "world"),
        driver.Collective("all_reduce", "all_reduce of 4 x float32", float32, 4, 64, 128),
        driver.Transfer(True, 1, 64, 4, float32),
        driver.Elementwise("add", 4, float32, 64, float32, 128, 192),
        npurt.DriverError("it failed", call="aclInit", code=100000),
    ]


def contents(value):
    """Return what two objects must share to count as the same, since not all of them define equality."""
    if isinstance(value, driver.Label):
        return value.name, value.site, value.position
    if isinstance(value, BaseException):
        return value.args, vars(value)
    return vars(value) if isinstance(value, Settings) else value


def test_the_releases_pickles_load(npurt_runtime):
    loaded = pickle.loads((RELEASE / "objects.pickle").read_bytes())
    assert [(type(value), contents(value)) for value in loaded] == [
        (type(value), contents(value)) for value in picklable_objects()
    ]


def test_a_new_pickle_names_only_public_modules(npurt_runtime):
    exceptions = [getattr(errors, name)("text") for name in errors.__all__]
    data = pickle.dumps([picklable_objects(), exceptions, npurt.Array, npurt.spawn, npurt.ops.add, afd.Window])
    names = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str) and text.startswith("npurt")}
    assert names == {"npurt", "npurt.afd", "npurt.config", "npurt.driver", "npurt.errors", "npurt.ops"}


@pytest.mark.parametrize("plot", [[], ["--plot", "trace.png"]])
def test_the_releases_trace_opens_whole(tmp_path, plot):
    if plot:
        need_module("matplotlib")
    printed = run_cleanly(*NPURT, "trace", RELEASE / "trace.json", *plot, cwd=tmp_path)
    assert printed.removesuffix("Drew trace.png\n") == (RELEASE / "trace-summary.txt").read_text()
    assert (tmp_path / "trace.png").exists() == bool(plot)


def test_the_releases_tutorial_driver_conforms(tmp_path):
    (metadata := tmp_path / "npurt_toy-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: npurt-toy\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[npurt.drivers]\ntoy = toy:ToyDriver\n")
    printed = run_cleanly(*NPURT, "conformance", "--driver", "toy", PYTHONPATH=f"{tmp_path}:{RELEASE}")
    assert int(re.search(r"\n(\d+) passed", printed)[1]) >= 20
