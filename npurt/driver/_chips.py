"""What each Ascend chip can compute and reduce, from the vendor's documentation."""

from __future__ import annotations

from typing import NamedTuple

_EVERY_OP = frozenset({"sum", "prod", "min", "max"})
_NO_PROD = _EVERY_OP - {"prod"}
_ARITHMETIC = ("add", "subtract", "multiply", "divide")
_ONLY_FLOAT16_MATMUL = frozenset({"matmul of bfloat16", "matmul of float32"})
_UNSIGNED = frozenset({"uint16", "uint32", "uint64"})


class Chip(NamedTuple):
    """The limits of one chip. Data is moved as bytes, so every dtype can be copied and sent.

    Args:
        name: The chip's name, such as "A2". See `full_name`.
        reductions: For each dtype's name, the reductions that collectives can do on it.
        missing_dtypes: The names of the dtypes that the chip can neither cast nor do arithmetic on.
        missing_operations: The operations that the chip lacks for every dtype or, as in "matmul of float32", for one.
    """

    name: str
    reductions: dict[str, frozenset[str]]
    missing_dtypes: frozenset[str] = frozenset()
    missing_operations: frozenset[str] = frozenset()

    @property
    def full_name(self) -> str:
        """What messages call the chip. The names in `CHIPS` leave out their vendor's, and any other is complete."""
        return f"Ascend {self.name}" if self in CHIPS.values() else self.name

    def refusal(self, operation: str, dtype: str, reduction: str | None = None) -> str | None:
        """Say why the chip cannot run an operation.

        Args:
            operation: An `Elementwise.op`, a `Collective.kind`, "matmul" or "send/recv".
            dtype: The name of the operands' dtype.
            reduction: The reduction, for a collective that has one. "avg" is allowed wherever "sum" is.
        Returns:
            The reason, as text for an error message, or `None` if the chip can run the operation.
        """
        if operation in self.missing_operations:
            return f"{self.full_name} has no {operation}"
        if f"{operation} of {dtype}" in self.missing_operations:
            return f"{self.full_name} has no {operation} of {dtype}; cast to float16"
        if reduction is not None:
            op = "sum" if reduction == "avg" else reduction
            if op not in self.reductions.get(dtype, ()):
                usable = ", ".join(name for name, ops in self.reductions.items() if op in ops)
                return f"{self.full_name} has no {reduction} reduction of {dtype}; cast to one of {usable}"
        elif (operation in _ARITHMETIC and dtype in _UNSIGNED) or (
            operation in (*_ARITHMETIC, "cast") and dtype in self.missing_dtypes
        ):
            return f"{self.full_name} cannot {operation} {dtype}; use a signed integer, float16 or float32"
        return None


def _reduces(*dtypes: str) -> dict[str, frozenset[str]]:
    return dict.fromkeys(dtypes, _EVERY_OP)


_BASIC = _reduces("int8", "int32", "float16", "float32")
_A2 = _BASIC | _reduces("int64") | {"int16": _NO_PROD, "bfloat16": _NO_PROD}

CHIPS = {
    "a2": Chip("A2", _A2),
    "a3": Chip("A3", _A2),
    "950": Chip("950", _A2 | _reduces("uint64", "float64")),
    "910": Chip("910", _BASIC | _reduces("int64"), frozenset({"bfloat16"}), _ONLY_FLOAT16_MATMUL),
    "310p": Chip(
        "310P",
        _BASIC | {"int16": frozenset({"sum"})},
        frozenset({"bfloat16"}),
        frozenset({"broadcast", "reduce", "scatter", "barrier", "send/recv"}) | _ONLY_FLOAT16_MATMUL,
    ),
}
"""The known Ascend chips, by lower-case name."""
