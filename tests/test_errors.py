"""The exception classes."""

import pickle

import npurt
from npurt import errors


def test_errors_survive_pickling():
    for name in errors.__all__:
        clone = pickle.loads(pickle.dumps(getattr(npurt, name)("text")))
        assert (type(clone).__name__, str(clone)) == (name, "text")
    clone = pickle.loads(pickle.dumps(npurt.DriverError("text", call="aclInit", code=7)))
    assert (clone.call, clone.code) == ("aclInit", 7)
