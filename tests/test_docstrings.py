"""Every public name has a docstring that covers its signature, and every example in one runs."""

import doctest
import inspect
import re

import numpy as np
import pytest

import npurt
from npurt import afd, debug, ops, testing

MADE_ONLY_BY_NPURT = (npurt.Batch, npurt.Work)  # so their constructors are not public


def public_objects():
    """Yield each public function, class, method and property, with its name.

    `doctest.DocTestFinder` would miss the methods. It goes by `__module__`, which is rewritten on public classes and
    not on their members, and it skips what a class inherits from a private base.
    """
    for module in (npurt, ops, afd, debug, testing):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                continue
            yield f"{module.__name__}.{name}", value
            if inspect.isclass(value):
                for member_name, member in inspect.getmembers(value, is_method_or_property):
                    if not member_name.startswith("_"):
                        yield f"{module.__name__}.{name}.{member_name}", member


def is_method_or_property(member):
    return inspect.isfunction(member) or inspect.ismethod(member) or isinstance(member, property)


def docstring(value):
    """Return the object's own docstring. `inspect.getdoc` would fall back on that of a base class."""
    return inspect.cleandoc(value.__doc__ or "")


def section(value, title):
    """Return the indented body of a Google-style section, or an empty string if there is none."""
    match = re.search(rf"^{title}:\n((?: {{4}}.*\n?)+)", docstring(value), re.MULTILINE)
    return match[1] if match else ""


def entries(value, title):
    """Return the names that a section such as `Args` describes, in order."""
    return re.findall(r"^ {4}\*{0,2}(\w+): \S", section(value, title), re.MULTILINE)


def omissions(value):
    """Yield what the docstring of a public object lacks."""
    if not docstring(value):
        yield "it has no docstring"
    elif inspect.isclass(value) and issubclass(value, tuple):
        if entries(value, "Attributes") != list(value._fields):
            yield f"Attributes must describe {list(value._fields)}"
    elif has_public_signature(value):
        signature = inspect.signature(value)
        parameters = [name for name in signature.parameters if name != "self"]
        if entries(value, "Args") != parameters:
            yield f"Args must describe {parameters}"
        returns_something = not inspect.isclass(value) and signature.return_annotation not in (None, "None")
        if returns_something and not section(value, "Returns"):
            yield "it has no Returns"


def has_public_signature(value):
    if inspect.isclass(value):
        return not issubclass(value, BaseException) and value not in MADE_ONLY_BY_NPURT
    return callable(value)


PUBLIC = dict(public_objects())
WITH_EXAMPLES = [name for name, value in PUBLIC.items() if section(value, "Example") or ">>>" in docstring(value)]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_covers_its_signature(name):
    assert list(omissions(PUBLIC[name])) == []


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_an_example_prints_what_it_shows(name):
    names = {"npurt": npurt, "ops": ops, "np": np}
    example = doctest.DocTestParser().get_doctest(docstring(PUBLIC[name]), names, name, None, None)
    assert example.examples, "the Example section has no `>>>` line"
    report = []
    with testing.fresh_runtime():
        results = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not results.failed, "".join(report)


def test_omissions_are_found():
    def undocumented() -> None: ...

    def incomplete(x, *, stream=None) -> int:
        """Count.

        Args:
            x: The array.
        """

    assert list(omissions(undocumented)) == ["it has no docstring"]
    assert list(omissions(incomplete)) == ["Args must describe ['x', 'stream']", "it has no Returns"]
