"""Mappings: what is said when the system refuses one, and who shares them."""

import errno
import os

import pytest

import npurt
from support import PYTHON, assert_names, error_of, run, run_cleanly


@pytest.mark.parametrize(("limit", "flag"), [("RLIMIT_AS", "-v"), ("RLIMIT_FSIZE", "-f")])
def test_a_limit_that_refuses_the_arena_is_named(script, limit, flag):
    program = script(f"""
        import resource
        resource.setrlimit(resource.{limit}, (8 << 30, 8 << 30))
        print(npurt.Device(0).zeros(1).numpy())
    """)
    error = run(PYTHON, program, status=1).stderr
    assert_names(error, "DriverError", f"ulimit {flag}", "NPURT_CPU_MEMORY")
    assert error.count("ulimit") == 1
    assert run_cleanly(PYTHON, program, NPURT_CPU_MEMORY="1 gib") == "[0.]\n"


def test_a_lack_of_descriptors_is_named(script):
    program = script("""
        import resource
        device, _ = npurt.Device(0), npurt.Device(1).empty(1)  # all that is imported late has been
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            device.empty(1)
        except npurt.DriverError as error:
            print(error)
    """)
    error = run_cleanly(PYTHON, program)
    assert "raise `ulimit -n`" in error and "NPURT_CPU_MEMORY" not in error


@pytest.mark.parametrize(
    ("number", "is_pinned", "settings", "text", "is_size_the_cause"),
    [
        (errno.ENOMEM, False, {"vm/max_map_count": 20}, "vm.max_map_count", False),
        (errno.ENOMEM, False, {"vm/overcommit_memory": 2}, "no free range", True),
        (errno.ENOMEM, True, {"vm/overcommit_memory": 2}, "vm.overcommit_memory=0`, or pin less", False),
        (errno.ENFILE, False, {}, "the whole system", False),
        (errno.EAGAIN, False, {}, "ulimit -l", True),
        (errno.EPERM, False, {}, "Operation not permitted", False),
    ],
)
def test_a_refused_mapping_names_its_own_cause(
    device, monkeypatch, number, is_pinned, settings, text, is_size_the_cause
):
    def refuse(*args):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("mmap.mmap", refuse)
    monkeypatch.setattr("npurt_cpu._system.kernel_setting", settings.get)
    error = str(error_of(npurt.empty_pinned if is_pinned else device.empty, 1))
    assert text in error and "ulimit -n" not in error
    assert ("NPURT_CPU_MEMORY" in error) == is_size_the_cause


def test_expandable_pinned_memory_follows_the_device_size_when_address_space_is_short(script):
    program = script("""
        import resource
        if sys.argv[1:]:
            resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        for _ in range(20):  # each turn releases the range, and reserves it again
            npurt.empty_pinned(1)
            npurt.host_empty_cache()
        kept = [npurt.empty_pinned(100 << 20, "uint8") for _ in range(5)]
        print({name: value for name, value in npurt.host_memory_stats().items() if "time" not in name}, flush=True)
        npurt.empty_pinned(600 << 20, "uint8")
    """)
    expandable = {"NPURT_ALLOC_CONF": "pin_memory_expandable_segments:True"}
    refused = run(PYTHON, program, "limited", status=1, **expandable)
    assert_names(refused.stderr, "for pinned memory", "`ulimit -v` is 8.00 GiB", "lower NPURT_CPU_MEMORY")
    lowered = run(PYTHON, program, "limited", status=1, NPURT_CPU_MEMORY="1GiB", **expandable)
    assert_names(lowered.stderr, "cannot grow past 1024.00 MiB", "raise NPURT_CPU_MEMORY")
    assert lowered.stdout == run_cleanly(PYTHON, program, NPURT_CPU_MEMORY="1GiB", **expandable)


@pytest.mark.parametrize("options", ["", "pin_memory_expandable_segments:True"])
def test_a_forked_child_has_its_own_copy_of_pinned_memory(script, options):
    program = script("""
        view = np.asarray(npurt.pin_memory(np.array([1, 2])))
        if os.fork() == 0:
            view[0] = 7
            print(view, flush=True)
            os._exit(0)
        os.wait()
        print(view)
    """)
    output = run_cleanly(PYTHON, "-W", "ignore::DeprecationWarning", program, NPURT_ALLOC_CONF=options)
    assert output == "[7 2]\n[1 2]\n"
