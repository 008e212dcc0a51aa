import pytest

SUITE = """
import npurt, pytest

kept = []

@pytest.fixture
def ones(npurt_device):
    return npurt_device.full(2, 1)

def test_clean(ones, npurt_spawn):
    assert npurt_spawn(lambda comm: comm.all_reduce(comm.device.full(1, 1)).numpy().item(), 3) == [3] * 3

@pytest.mark.npurt(cpu_devices=2)
def test_starts_afresh(npurt_device):
    assert npurt.device_count() == 2 and npurt_device.memory_stats()["allocation.all.allocated"] == 0

def test_race(ones):
    npurt.ops.fill(ones, 2, stream=ones.device.create_stream()).numpy()

def test_leak(ones):
    kept.append(ones[:1])

def test_lost_error(ones):
    npurt.kernel(lambda x: 1 / 0)(ones)
"""


@pytest.mark.parametrize("options", [(), ("-n", "2")])
def test_the_fixtures_find_races_leaks_and_lost_errors(pytester, monkeypatch, options):
    monkeypatch.setenv("NPURT_CHECK", "0")
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess(*options)
    result.assert_outcomes(passed=4, failed=1, errors=2)
    for text in ("*RaceError*", "* an array of 8 bytes allocated at*.py:7*", "*ZeroDivisionError*"):
        result.stdout.fnmatch_lines([text])


def test_it_is_inert_until_asked_for(pytester, monkeypatch):
    monkeypatch.setenv("NPURT_DRIVER", "nonsense")
    pytester.makepyfile("import sys\ndef test(): assert 'npurt_cpu' not in sys.modules")
    assert pytester.runpytest_subprocess().ret == 0


def test_a_lost_error_fails_the_run_without_the_fixtures_too(pytester):
    pytester.makepyfile("import npurt\ndef test(): npurt.kernel(lambda x: 1 / 0)(npurt.Device(0).zeros(1))")
    result = pytester.runpytest_subprocess()
    assert result.ret == 1 and "nobody waited" in result.stderr.str()
