"""Decides whether prefill may start a prompt before decode has found room for it. It does no I/O.

A handoff holds blocks on both engines. If one request took prefill's cache and another took decode's, each would wait
for the other's blocks. Waiting for decode every time would rule that out, and add a round trip to each request. So
prefill starts early only within its *spare* room: what is left beside the longest possible prompt. A request that holds
decode's blocks can then always get prefill's, and so always ends.
"""

from collections.abc import Callable


class Admission:
    def __init__(self, spare_tokens: int, awaits_room: Callable[[str], bool]) -> None:
        """`awaits_room` says whether a handoff is still open, and has no blocks on decode yet."""
        self._spare_tokens, self._awaits_room = spare_tokens, awaits_room
        self._early: dict[str, int] = {}  # the room that each handoff takes that was started early

    def may_start(self, handoff: str, tokens: int) -> bool:
        if handoff in self._early or not self._awaits_room(handoff):
            return True
        self._forget_settled()
        return sum(self._early.values()) + tokens <= self._spare_tokens

    def started(self, handoff: str, tokens: int) -> None:
        self._early[handoff] = tokens
        self._forget_settled()

    def _forget_settled(self) -> None:
        self._early = {handoff: tokens for handoff, tokens in self._early.items() if self._awaits_room(handoff)}
