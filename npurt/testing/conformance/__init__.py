"""The tests that every driver must pass, which `npurt conformance` runs. None of them looks at a driver's name."""

from npurt.driver import bfloat16

bfloat16()  # registers the dtype, so that the tests can pass "bfloat16" to NumPy
