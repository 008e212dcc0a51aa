"""What defines a driver. `npurt conformance` runs it; no test here looks at a driver's name."""

from npurt.driver import bfloat16

bfloat16()  # after this NumPy knows the name too
