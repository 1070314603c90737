"""Turns one stream's events into marked steps, and hides the replay of a resumed one. It does no I/O."""

import re

import msgspec

from kvpush_connector import journal
from kvpush_connector.journal import Step, mark

# The values that vLLM draws at random or reads from the clock, and then repeats in later events.
_ID = re.compile(rb'(?<=")(?:(?:id|item_id|call_id)":"|created(?:_at)?":(?=\d{9}))([\w.:-]+)')


class ReplayDiffers(Exception):
    """This engine makes other events of the journal's tokens than the client has seen."""


class Recorder:
    def __init__(self) -> None:
        self._held: list[bytes] = []  # the events since the last step
        self._client_ids: dict[bytes, bytes] = {}  # for each id of this engine's, the one that the client knows
        self._is_resumed = False

    def hold(self, events: bytes) -> None:
        self._held.append(events)

    def take_held(self) -> bytes:
        """Returns the events since the last step, with the ids that the client knows."""
        events, self._held = b"".join(self._held), []
        return _ID.sub(self._with_client_id, events) if self._is_resumed else events

    def end_step(self, step: Step) -> bytes:
        """Completes a step with what its events showed. Returns those events and its mark."""
        ids = self._new_ids()
        self._client_ids.update(zip(ids, ids, strict=True))
        events = self.take_held()
        step.events, step.ids = events.count(b"\n\n"), [each.decode() for each in ids]
        return events + mark(journal.STEP, msgspec.json.encode(step))

    def end_replayed_step(self, step: Step) -> None:
        """Drops a replayed step's events, and learns which of this engine's ids stands for which of the client's.

        Both engines show their ids in the same order, so the order is all that is needed to match them.
        """
        ids, events = self._new_ids(), sum(each.count(b"\n\n") for each in self._held)
        if (len(ids), events) != (len(step.ids), step.events):
            raise ReplayDiffers("its parsers make other events of the same tokens")
        self._client_ids.update(zip(ids, map(str.encode, step.ids), strict=True))
        self._held, self._is_resumed = [], True

    def _new_ids(self) -> list[bytes]:
        found = dict.fromkeys(each for events in self._held for each in _ID.findall(events))
        return [each for each in found if each not in self._client_ids]

    def _with_client_id(self, found: re.Match[bytes]) -> bytes:
        return found[0].removesuffix(found[1]) + self._client_ids.get(found[1], found[1])
