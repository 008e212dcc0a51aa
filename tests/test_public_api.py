"""What is public is kept for good. `python tests/test_public_api.py` rewrites the list; only add to it."""

import argparse
import enum
import inspect
import re
import types
from pathlib import Path

import npurt
from npurt import afd, cli, config, debug, driver, errors, ops, testing

PINNED = Path(__file__).parent / "data/public-api.txt"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def describe(name, value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield name + signature(value) + ", abstract" * getattr(value, "__isabstractmethod__", False)
    elif not inspect.isclass(value) or isinstance(value, types.GenericAlias):
        yield f"{name} = {value!r}" if isinstance(value, int | float) else name
    elif issubclass(value, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in value)
    elif hasattr(value, "_fields"):
        yield f"{name}: {', '.join(value._fields)}"
        if defaults := [f"{field}={default!r}" for field, default in value._field_defaults.items()]:
            yield f"{name} defaults: {', '.join(defaults)}"
        for member, method in vars(value).items():
            if inspect.isfunction(method) and not member.startswith("_"):
                yield from describe(f"{name}.{member}", method)
    else:
        yield name if value in (npurt.Batch, npurt.Work) else name + signature(value)  # only npurt makes those
        for member in dir(value):
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member))


def surface():
    for module in (npurt, ops, afd, debug, testing, driver, config):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield f"npurt.errors: {', '.join(errors.__all__)}"
    yield f"npurt.driver.CHIPS: {', '.join(driver.CHIPS)}"
    defaults = config.Settings()
    for name, variable in config.Settings.variables().items():
        yield f"{variable}: Settings.{name}, by default {getattr(defaults, name)!r}"
    for name, command in cli._COMMANDS.items():
        command.configure(parser := argparse.ArgumentParser(add_help=False))
        yield " ".join(["npurt", name, *(flag for action in parser._actions for flag in action.option_strings)])


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_the_manual_mentions_every_public_name():
    pages = [path.read_text() for path in (PINNED.parents[2] / "docs").glob("*.md")]
    prose = [re.sub(r"^```.*?^```", "", page, flags=re.DOTALL | re.MULTILINE) for page in pages]
    code_spans = "\n".join(span for page in prose for span in re.findall(r"`([^`]+)`", page))
    lines = [line for line in surface() if " -" not in line and not line.startswith(("npurt.driver.", "npurt.config."))]
    names = [re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in lines]
    assert [name for name in names if not re.search(rf"\b{re.escape(name)}\b", code_spans)] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
