"""`npurt info`."""

from support import NPURT, assert_names, run, run_cleanly, started


def test_info_shows_drivers_devices_and_settings():
    output = run_cleanly(*NPURT, "info", NPURT_CPU_DEVICES=2, NPURT_CPU_MEMORY="8g")
    assert_names(
        output, "cpu (in use): 2 device(s)", "acl: unavailable", "1: simulated NPU, 8.00 GiB free", "600 s (default)"
    )
    assert_names(run(*NPURT, "info", status=1, NPURT_TIMEOUT="soon").stderr, "NPURT_TIMEOUT='soon'")


def test_a_reader_that_leaves_early_is_no_error():
    with started(*NPURT, "info") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)
