"""What is public is kept for good. `python tests/test_public_api.py` rewrites the list; only add to it."""

import argparse
import inspect
from pathlib import Path

import npurt
from npurt import afd, cli, config, debug, ops, testing

PINNED = Path(__file__).parent / "data/public-api.txt"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value) if callable(value) else name
    elif issubclass(value, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    elif issubclass(value, tuple):
        yield f"{name}: {', '.join(value._fields)}"
    else:
        yield name if value in (npurt.Batch, npurt.Work) else name + signature(value)  # only npurt makes those
        for member in dir(value):
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member))


def surface():
    for module in (npurt, ops, afd, debug, testing):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from config.Settings.variables().values()
    for name, command in cli._COMMANDS.items():
        command.configure(parser := argparse.ArgumentParser(add_help=False))
        yield " ".join(["npurt", name, *(flag for action in parser._actions for flag in action.option_strings)])


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_the_manual_mentions_every_public_name():
    manual = "".join(path.read_text() for path in (PINNED.parents[2] / "docs").glob("*.md"))
    names = [line.partition("(")[0].partition(":")[0].rpartition(".")[2] for line in surface() if " -" not in line]
    assert [name for name in names if name not in manual] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
