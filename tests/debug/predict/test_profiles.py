import json

import pytest

from npurt.debug.predict import chip_names, load_profile, parse_duration, parse_rate
from npurt.debug.predict._model import Model
from support import assert_names


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("25GB/s", 25e9),
        (" 25 gB/s ", 25e9),
        ("25G", 25e9),
        ("1.5GiB/s", 1.5 * 2**30),
        ("2e3 MBps", 2e9),
        ("200Gbit/s", 25e9),
        ("200Gb/s", 25e9),
        ("200gbps", 25e9),
    ],
)
def test_rates(text, rate):
    assert parse_rate(text) == rate


@pytest.mark.parametrize(
    ("text", "seconds"), [("5us", 5e-6), ("5 µs", 5e-6), ("0.2MS", 2e-4), ("0", 0), ("1e3ns", 1e-6)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["", "25", "0GB/s", "-1GB/s", "25gb/s", "inf", "1e999GB/s", "5 weeks", "1e99s"])
@pytest.mark.parametrize("parse", [parse_rate, parse_duration])
def test_a_figure_without_a_clear_unit_or_a_sensible_size_is_refused(parse, text):
    with pytest.raises(ValueError, match="such as|as in|must be|at most"):
        parse(text)


def test_every_chip_has_its_figures_and_their_source():
    profiles = {name: load_profile(name.upper()) for name in chip_names()}
    figures = {name: profile.matrix_tflops["bfloat16"] for name, profile in profiles.items()}
    assert figures == {"910b2": 354, "910b3": 295, "910b4": 246, "a3": 354}
    assert all("msmodeling" in profile.source for profile in profiles.values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_profile_changes_only_what_it_lists(tmp_path, encoding):
    (path := tmp_path / "mine.json").write_text('{"base": "910b3", "matrix_tflops": {"float16": 9}}', encoding)
    profile = load_profile(str(path))
    assert (profile.name, profile.links) == ("mine.json", load_profile("910b2").links)
    assert (profile.matrix_tflops["float16"], profile.matrix_tflops["float32"]) == (9, 83)


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ([], "JSON object"),
        ({}, "lacks matrix_tflops"),
        ({"base": "h100"}, "910b2"),
        ({"base": "a3", "bandwith": 1}, "memory_bandwidth"),
        ({"base": "a3", "memory_bandwidth": 1600}, "memory_bandwidth is 1600"),
        ({"base": "a3", "link_efficiency": 70}, "at most 1"),
        ({"base": "a3", "links": [{"latency": "1us"}]}, "lacks bandwidth"),
        ({"base": "a3", "links": [{"bandwidth": "1GB/s"}] * 2}, "`devices`"),
    ],
)
def test_a_bad_profile_is_explained(tmp_path, entries, words):
    (path := tmp_path / "mine.json").write_text(json.dumps(entries))
    with pytest.raises(ValueError) as caught:
        load_profile(str(path))
    assert_names(caught.value, "mine.json", words)


def test_a_collective_across_hosts_sends_only_each_devices_part_between_them():
    model, inside, between = Model(load_profile("910b2")), 28e9 * 0.7, 25e9 * 0.7
    assert model.collective("all_gather", 1e9, range(32), (0,)).link_seconds == pytest.approx(
        1e9 / 8 / inside + 1e9 / 8 * 3 / 4 / between
    )
    assert model.collective("all_gather", 1e9, range(0, 32, 8), (0,)).link_seconds == pytest.approx(0.75e9 / between)
    assert model.collective("all_to_all", 1e9, range(32), (0,)).link_seconds == pytest.approx(
        1e9 / 32 / inside + 0.75e9 / between
    )
