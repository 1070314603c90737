"""Decode's side of every handoff. Each event appends to `effects`."""

from dataclasses import dataclass

from kvpush_connector.contract import Progress
from kvpush_connector.handoff.effects import Effect, Ended, Fail, Reconnect, Send, Unpin, count_blocks
from kvpush_connector.handoff.messages import (
    Advancing,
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

NOTIFICATION_SECONDS = 5  # how long the ranks may look for the notification of a write that prefill says has ended
ADVANCING_SECONDS = 3  # how long prefill's word that the writes advance is good for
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
    quiet_until: float | None = None  # set while prefill has not been told of it
    advanced_at: float | None = None  # says prefill
    written_at: float | None = None  # likewise
    given_up: bool = False  # the request no longer waits


class DecodeSide:
    def __init__(self, timeout_seconds: float) -> None:
        self.effects: list[Effect] = []
        self.receives: dict[str, Receive] = {}
        self._timeout = timeout_seconds

    def request_arrived(
        self, handoff: str, prefill: Peer, prompt: Prompt, notify: str, now: float, quiet_seconds: float = 0
    ) -> None:
        """The id must not be in `receives`.

        A request that may well need no KV is kept from prefill for `quiet_seconds`, or until it has blocks.
        """
        receive = self.receives[handoff] = Receive(prefill, prompt, notify, now + self._timeout)
        if quiet_seconds:
            receive.quiet_until = now + quiet_seconds
        else:
            self._speak(handoff, receive)

    def request_rejected(self, handoff: str, prefill: Peer) -> None:
        """The API server refused the request, or its client left. Prefill is told, if nothing else will tell it."""
        if handoff not in self.receives:
            self.effects.append(Send(prefill, Cancel(handoff, None)))

    def allocated(self, handoff: str, blocks: Blocks) -> None:
        """`blocks` have been pinned for us."""
        receive = self.receives[handoff]
        receive.blocks = blocks
        if receive.quiet_until is not None:
            self._speak(handoff, receive)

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
        if receive.quiet_until is not None and not fail:
            del self.receives[handoff]  # it never became a handoff
            return
        receive.given_up, receive.deadline = True, now + UNREGISTERED_CANCEL_SECONDS
        self.effects += [Ended(handoff, outcome), Fail(handoff)] if fail else [Ended(handoff, outcome)]
        if receive.written_at is not None:
            self._settle(handoff, outcome)
            return
        if not receive.registered:
            self._unpin(receive)
        self._speak(handoff, receive)

    def peer_gone(self, peer: Peer, now: float) -> None:
        for handoff in [handoff for handoff, receive in self.receives.items() if receive.prefill == peer]:
            self._settle(handoff, Outcome.PEER_GONE)

    def receive(self, sender: Peer, message: Message, now: float) -> None:
        if not isinstance(message, Offer | Advancing | Closed):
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
        elif isinstance(message, Advancing):
            if receive.registered and not receive.given_up:
                receive.advanced_at, receive.deadline = now, now + self._timeout
        elif receive.registered and message.outcome is Outcome.WRITTEN and not receive.given_up:
            receive.written_at = now if receive.written_at is None else receive.written_at
        else:
            if message.outcome is Outcome.UNREACHABLE:
                self.effects.append(Reconnect(sender))
            self._settle(message.handoff, Outcome.REFUSED if message.outcome is Outcome.WRITTEN else message.outcome)

    def ranks_looked(self, at: float, now: float) -> None:
        """Every rank has reported the notifications that it had by `at`. They look only between steps, so a long
        step must not count against a write."""
        for handoff, receive in list(self.receives.items()):
            if receive.written_at is not None and at > receive.written_at + NOTIFICATION_SECONDS:
                self.give_up(handoff, Outcome.EXPIRED, now, fail=True)

    def progress(self, handoff: str, now: float) -> Progress:
        """Of a request that has its blocks, and waits for its KV."""
        receive = self.receives.get(handoff)
        if receive is None or not receive.armed or receive.written_at is not None:
            return Progress.QUEUED  # the next move is this engine's
        is_advancing = receive.advanced_at is not None and now < receive.advanced_at + ADVANCING_SECONDS
        return Progress.RECEIVING if is_advancing else Progress.WAITING

    def tick(self, now: float) -> None:
        for handoff, receive in list(self.receives.items()):
            if receive.quiet_until is not None and now < receive.quiet_until:
                continue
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
        receive.quiet_until = None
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
