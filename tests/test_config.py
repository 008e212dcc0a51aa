import pytest

import npurt
from npurt import config
from npurt.testing import fresh_runtime
from support import assert_names


@pytest.mark.parametrize("text", ["8G", "8g", "8GiB", " 8 gb ", "8192M", "8.0Gi", "8_589_934_592", "8589934592 bytes"])
def test_sizes_are_read_as_people_type_them(text):
    with fresh_runtime(cpu_memory=text):
        assert npurt.Device(0).mem_info() == (8 << 30, 8 << 30)


@pytest.mark.parametrize(("text", "seconds"), [("30", 30), ("2.5 S", 2.5), ("500ms", 0.5), ("2min", 120), ("1e1", 10)])
def test_durations_are_read_with_their_units(text, seconds):
    assert config.parse_seconds(text) == seconds


@pytest.mark.parametrize(
    ("variable", "text", "advice"),
    [
        ("NPURT_DRIVER", "tpu", "cpu"),
        ("NPURT_CPU_MEMORY", "8", "8GiB"),
        ("NPURT_CPU_MEMORY", "8,5G", "8GiB"),
        ("NPURT_CPU_DEVICES", "0", "1 to 1024"),
        ("NPURT_CPU_CHIP", "910b", "a2, a3, 950"),
        ("NPURT_CHECK", "maybe", "1 or 0"),
        ("ASCEND_RT_VISIBLE_DEVICES", "1,0", "ascending"),
    ],
)
def test_a_bad_setting_is_named_at_first_use(variable, text, advice):
    with fresh_runtime(**{variable: text}), pytest.raises(npurt.ConfigError) as caught:
        npurt.Device(0).zeros(1)
    assert_names(caught.value, variable, text, advice)


def test_case_and_spaces_do_not_matter():
    with fresh_runtime(driver=" CPU ", cpu_chip="A2", cpu_devices=" 2", check="Off", timeout=""):
        assert (npurt.driver_name(), npurt.device_count()) == ("cpu", 2)
        assert npurt.Device(1).name == "simulated Ascend A2"


def test_the_list_of_visible_devices_ends_at_a_malformed_entry():
    with fresh_runtime(ASCEND_RT_VISIBLE_DEVICES="1,2,3"):
        assert npurt.device_count() == 3
    with fresh_runtime(ASCEND_RT_VISIBLE_DEVICES="1, 2,3"), pytest.warns(npurt.ConfigWarning, match="' 2'"):
        assert npurt.device_count() == 1


@pytest.mark.parametrize(("text", "count"), [(" 1,2", 0), ("1,2 ", 1)])
def test_a_space_around_the_visible_devices_counts_as_on_ascend_and_is_named(text, count):
    with fresh_runtime(ASCEND_RT_VISIBLE_DEVICES=text), pytest.warns(npurt.ConfigWarning, match="without spaces"):
        assert npurt.device_count() == count


def test_a_misspelt_variable_warns(monkeypatch):
    monkeypatch.setenv("NPURT_TIMOUT", "3")
    monkeypatch.setenv("NPURT_TOY_COLOUR", "red")
    with fresh_runtime(), pytest.warns(npurt.ConfigWarning, match="did you mean NPURT_TIMEOUT") as caught:
        npurt.device_count()
    assert len(caught) == 1
