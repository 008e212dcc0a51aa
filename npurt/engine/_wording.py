"""The names that reports use for the program's objects and calls. A front end replaces them with its own."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Wording:
    array: str = "array"
    wait_for_stream: str = "stream.wait(other_stream) or stream.wait(event)"
    wait_on_host: str = "its synchronize(), or an event's"
    capture_the_call: str = "pass the capturing stream as stream="
    fill_an_array: str = "copy_from()"
    wait_for_work: str = "work.wait(stream)"
    wait_for_work_on_host: str = "work.synchronize()"
    order_work_after: str = "pass {stream} as stream=, or a stream that has waited for it"
    communication: dict[str, str] = field(default_factory=dict)
    """Phrases of the errors that drivers write about communication, with what to say in their place."""

    def translate(self, text: str) -> str:
        """Return the text of a `CommError` in the program's words."""
        for phrase, replacement in self.communication.items():
            text = text.replace(phrase, replacement)
        return text


wording = Wording()
