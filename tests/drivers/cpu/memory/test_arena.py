"""The address space that holds a simulated device's memory."""

import pytest

from support import PYTHON, assert_names, run, run_cleanly


@pytest.mark.parametrize(("limit", "flag"), [("RLIMIT_AS", "-v"), ("RLIMIT_FSIZE", "-f")])
def test_a_limit_that_refuses_the_arena_is_named(script, limit, flag):
    program = script(f"""
        import resource
        resource.setrlimit(resource.{limit}, (8 << 30, 8 << 30))
        print(npurt.Device(0).zeros(1).numpy())
    """)
    assert_names(run(PYTHON, program, status=1).stderr, "DriverError", f"ulimit {flag}", "NPURT_CPU_MEMORY")
    assert run_cleanly(PYTHON, program, NPURT_CPU_MEMORY="1 gib") == "[0.]\n"
