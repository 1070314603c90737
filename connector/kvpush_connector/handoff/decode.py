"""Decode's side of every handoff. Each event appends to `effects`."""

from dataclasses import dataclass

from kvpush_connector.handoff.effects import Effect, Ended, Fail, Send, Unpin, count_blocks
from kvpush_connector.handoff.messages import (
    Blocks,
    Cancel,
    Closed,
    Message,
    Offer,
    Outcome,
    Peer,
    Prompt,
    Register,
    Want,
)

NOTIFICATION_SECONDS = 5  # how long the news of a write may come before the write's own notification
UNREGISTERED_CANCEL_SECONDS = 30  # after that, prefill's lease does the same job


@dataclass
class Receive:
    prefill: Peer
    prompt: Prompt
    notify: str
    deadline: float
    blocks: Blocks | None = None  # pinned
    armed: bool = False  # every rank is ready for the write
    ticket: int | None = None
    registered: bool = False  # so a write may come
    written: bool = False  # says prefill
    given_up: bool = False  # the request no longer waits


class DecodeSide:
    def __init__(self, timeout_seconds: float) -> None:
        self.effects: list[Effect] = []
        self.receives: dict[str, Receive] = {}
        self._timeout = timeout_seconds

    def request_arrived(self, handoff: str, prefill: Peer, prompt: Prompt, notify: str, now: float) -> None:
        """The id must not be in `receives`."""
        receive = self.receives[handoff] = Receive(prefill, prompt, notify, now + self._timeout)
        self._speak(handoff, receive)

    def allocated(self, handoff: str, blocks: Blocks) -> None:
        """`blocks` have been pinned for us."""
        self.receives[handoff].blocks = blocks

    def armed(self, handoff: str) -> None:
        if receive := self.receives.get(handoff):
            receive.armed = True
            self._register(handoff, receive)

    def landed(self, handoff: str) -> None:
        """On every rank."""
        if handoff in self.receives:
            self._settle(handoff, Outcome.WRITTEN, fail=False)

    def give_up(self, handoff: str, outcome: Outcome, now: float, fail: bool) -> None:
        """The request has ended or needs nothing; or, with `fail`, must now be ended."""
        receive = self.receives.get(handoff)
        if receive is None or receive.given_up:
            return
        receive.given_up, receive.deadline = True, now + UNREGISTERED_CANCEL_SECONDS
        self.effects += [Ended(handoff, outcome), Fail(handoff)] if fail else [Ended(handoff, outcome)]
        if receive.written:
            self._settle(handoff, outcome)
            return
        if not receive.registered:
            self._unpin(receive)
        self._speak(handoff, receive)

    def peer_gone(self, peer: Peer, now: float) -> None:
        for handoff in [handoff for handoff, receive in self.receives.items() if receive.prefill == peer]:
            self._settle(handoff, Outcome.PEER_GONE)

    def receive(self, sender: Peer, message: Message, now: float) -> None:
        if not isinstance(message, Offer | Closed):
            return
        receive = self.receives.get(message.handoff)
        if receive is None or receive.prefill != sender:
            return
        if isinstance(message, Offer):
            if not receive.registered:
                receive.ticket = message.ticket
                self._register(message.handoff, receive)
        elif receive.registered and message.ticket != receive.ticket:
            pass  # about some other ticket, so it proves nothing about ours
        elif receive.registered and message.outcome is Outcome.WRITTEN and not receive.given_up:
            receive.written, receive.deadline = True, min(receive.deadline, now + NOTIFICATION_SECONDS)
        else:
            self._settle(message.handoff, Outcome.REFUSED if message.outcome is Outcome.WRITTEN else message.outcome)

    def tick(self, now: float) -> None:
        for handoff, receive in list(self.receives.items()):
            if now < receive.deadline or (receive.given_up and receive.registered):
                self._speak(handoff, receive)
            elif receive.given_up:
                del self.receives[handoff]
            else:
                self.give_up(handoff, Outcome.EXPIRED, now, fail=True)

    def is_busy(self, now: float) -> bool:
        """Never: a request that waits keeps the engine awake itself, and quarantine must not hold up a drain."""
        return False

    def quarantined_blocks(self, now: float) -> int:
        return sum(count_blocks(receive.blocks) for receive in self.receives.values() if receive.given_up)

    def _register(self, handoff: str, receive: Receive) -> None:
        if receive.armed and receive.ticket is not None and not receive.registered and not receive.given_up:
            receive.registered = True
            self._speak(handoff, receive)

    def _speak(self, handoff: str, receive: Receive) -> None:
        message: Message
        if receive.given_up:
            message = Cancel(handoff, receive.ticket if receive.registered else None)
        elif receive.registered:
            assert receive.ticket is not None and receive.blocks is not None
            message = Register(handoff, receive.ticket, receive.blocks, receive.notify)
        else:
            message = Want(handoff, receive.prompt)
        self.effects.append(Send(receive.prefill, message))

    def _settle(self, handoff: str, outcome: Outcome, fail: bool = True) -> None:
        """No write can land any more."""
        receive = self.receives.pop(handoff)
        if not receive.given_up:
            self.effects += [Ended(handoff, outcome), Fail(handoff)] if fail else [Ended(handoff, outcome)]
        self._unpin(receive)

    def _unpin(self, receive: Receive) -> None:
        if receive.blocks is not None:
            self.effects.append(Unpin(receive.blocks))
        receive.blocks = None
