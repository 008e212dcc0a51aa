"""The names that reports use for the program's objects and calls. A front end replaces them with its own."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Wording:
    array: str = "array"
    wait_for_stream: str = "stream.wait(other_stream) or stream.wait(event)"
    wait_on_host: str = "its synchronize(), or an event's"
    capture_the_call: str = "pass the capturing stream as stream="
    fill_an_array: str = "copy_from()"


wording = Wording()
