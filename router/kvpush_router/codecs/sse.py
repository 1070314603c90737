"""Server-sent events, in the form that vLLM writes: an optional `event:` line, one `data:` line, and a blank line."""

from typing import NamedTuple

CONTENT_TYPE = "text/event-stream"
EVENT_END = b"\n\n"


class Event(NamedTuple):
    name: bytes = b""
    data: bytes = b""  # empty in a comment, such as a keep-alive

    @staticmethod
    def parse(lines: bytes) -> "Event":
        """Reads one event, given without its blank line."""
        fields = {name: value.removeprefix(b" ") for name, _, value in (s.partition(b":") for s in lines.split(b"\n"))}
        return Event(fields.get(b"event", b""), fields.get(b"data", b""))

    def encode(self) -> bytes:
        return (b"event: %s\n" % self.name if self.name else b"") + b"data: " + self.data + EVENT_END
