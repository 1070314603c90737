"""Decode's side of every handoff. Each public method takes one event, and appends what must be done to `effects`.

A handoff is in one of three states, and each state has one message that is repeated on every tick:

    wanting      Sends Want. It moves on once prefill has offered a ticket, and every rank is ready for the write.
    registered   Sends Register. A write may come at any time. It ends when every write has landed.
    given up     Sends Cancel. The request has ended, by an abort, a failure or a deadline.

A handoff that is given up before it registers frees its blocks at once, since prefill does not know them. One that had
registered keeps them pinned until Closed arrives or the peer is gone. That is the quarantine.
"""

import math
from dataclasses import dataclass

from kvpush_connector.contract import Progress
from kvpush_connector.handoff.effects import (
    CountCached,
    Effect,
    Ended,
    Fail,
    Reconnect,
    Send,
    StartAnswer,
    Unpin,
    count_blocks,
)
from kvpush_connector.handoff.messages import (
    Advancing,
    Blocks,
    Cached,
    Cancel,
    Closed,
    FirstToken,
    Message,
    Offer,
    Outcome,
    Peer,
    Prompt,
    Register,
    Want,
)

NOTIFICATION_SECONDS = 5  # how long the ranks may look for the notification of a write that prefill says has ended
ADVANCING_SECONDS = 3  # how long prefill's offer, or its word that the writes advance, is good for
UNREGISTERED_CANCEL_SECONDS = 30  # after that, prefill's lease does the same job


@dataclass
class DecodeHandoff:
    """The state of one handoff."""

    prefill: Peer
    prompt: Prompt
    notify: str
    deadline: float
    blocks: Blocks | None = None  # pinned
    armed: bool = False  # every rank is ready for the write
    ticket: int | None = None
    offered_at: float = -math.inf  # when prefill last offered it
    registered: bool = False  # from then on, a write may come
    deferred_until: float | None = None  # set while prefill has not been told of it
    advanced_at: float | None = None  # when prefill last said that the writes advance
    written_at: float | None = None  # when prefill said that they have all ended
    given_up_at: float | None = None  # from then on, the request no longer waits

    @property
    def given_up(self) -> bool:
        return self.given_up_at is not None


class DecodeSide:
    def __init__(self, timeout_seconds: float) -> None:
        self.effects: list[Effect] = []
        self.receives: dict[str, DecodeHandoff] = {}
        self._timeout = timeout_seconds

    def request_arrived(
        self, handoff: str, prefill: Peer, prompt: Prompt, notify: str, now: float, defer_seconds: float = 0
    ) -> None:
        """Starts a handoff, whose id must not be in `receives`.

        A request that may turn out to be cached is deferred: prefill hears of it only after `defer_seconds`, or once it
        is known to need the KV.
        """
        receive = self.receives[handoff] = DecodeHandoff(prefill, prompt, notify, now + self._timeout)
        if defer_seconds:
            receive.deferred_until = now + defer_seconds
        else:
            self._send_current_message(handoff, receive)

    def request_rejected(self, handoff: str, prefill: Peer) -> None:
        """Tells prefill of a request that the API server rejected or whose client left, unless it is in a handoff."""
        if handoff not in self.receives:
            self.effects.append(Send(prefill, Cancel(handoff, None)))

    def allocated(self, handoff: str, blocks: Blocks) -> None:
        """Takes the blocks that the KV is to land in. The caller has pinned them."""
        self.receives[handoff].blocks = blocks
        self.needs_kv(handoff)

    def needs_kv(self, handoff: str) -> None:
        """Ends a request's deferral, because it has turned out not to be cached."""
        if (receive := self.receives[handoff]).deferred_until is not None:
            self._send_current_message(handoff, receive)

    def armed(self, handoff: str) -> None:
        """Notes that every rank is ready to be written to."""
        if receive := self.receives.get(handoff):
            receive.armed = True
            self._register(handoff, receive)

    def extend_deadline(self, handoff: str, now: float) -> None:
        if (receive := self.receives.get(handoff)) and not receive.given_up:
            receive.deadline = now + self._timeout

    def landed(self, handoff: str) -> None:
        """Ends a handoff whose writes have landed on every rank."""
        if handoff in self.receives:
            self._settle(handoff, Outcome.WRITTEN, fail=False)

    def give_up(self, handoff: str, outcome: Outcome, now: float, fail: bool) -> None:
        """Calls a handoff off. With `fail`, its request is still waiting, and is ended with an error."""
        receive = self.receives.get(handoff)
        if receive is None or receive.given_up:
            return
        if receive.deferred_until is not None and not fail:
            del self.receives[handoff]  # it never became a handoff
            return
        receive.given_up_at, receive.deadline = now, now + UNREGISTERED_CANCEL_SECONDS
        self.effects += [Ended(handoff, outcome), Fail(handoff)] if fail else [Ended(handoff, outcome)]
        if receive.written_at is not None:
            self._settle(handoff, outcome)
            return
        if not receive.registered:
            self._unpin(receive)
        self._send_current_message(handoff, receive)

    def peer_gone(self, peer: Peer, now: float) -> None:
        for handoff in [handoff for handoff, receive in self.receives.items() if receive.prefill == peer]:
            self._settle(handoff, Outcome.PEER_GONE)

    def receive(self, sender: Peer, message: Message, now: float) -> None:
        if not isinstance(message, Offer | Advancing | Cached | FirstToken | Closed):
            return
        receive = self.receives.get(message.handoff)
        if receive is None or receive.prefill != sender:
            return
        if isinstance(message, Offer):
            if not receive.registered:
                receive.ticket, receive.offered_at = message.ticket, now
                self._register(message.handoff, receive)
        elif receive.registered and message.ticket != receive.ticket:
            pass  # about some other ticket, so it proves nothing about ours
        elif isinstance(message, Advancing):
            if receive.registered and not receive.given_up:
                receive.advanced_at, receive.deadline = now, now + self._timeout
        elif isinstance(message, Cached):
            if receive.registered and not receive.given_up:
                self.effects.append(CountCached(message.handoff, message.counts))
        elif isinstance(message, FirstToken):
            if receive.registered and not receive.given_up:
                self.effects.append(StartAnswer(message.handoff, message.token))
        elif receive.registered and message.outcome is Outcome.WRITTEN and not receive.given_up:
            receive.written_at = now if receive.written_at is None else receive.written_at
        else:
            if message.outcome is Outcome.UNREACHABLE:
                self.effects.append(Reconnect(sender))
            self._settle(message.handoff, Outcome.REFUSED if message.outcome is Outcome.WRITTEN else message.outcome)

    def notifications_read(self, at: float, now: float) -> None:
        """Fails each handoff that prefill reported as written, but whose notifications never came.

        `at` is a time by which every rank has read its notifications. Ranks read them only between steps, so using
        `now` would count a long step against the write.
        """
        for handoff, receive in list(self.receives.items()):
            if receive.written_at is not None and at > receive.written_at + NOTIFICATION_SECONDS:
                self.give_up(handoff, Outcome.EXPIRED, now, fail=True)

    def progress(self, handoff: str, now: float) -> Progress:
        """Says how far a request has got that is known to need its KV."""
        receive = self.receives.get(handoff)
        if receive and receive.blocks is None and now > receive.offered_at + ADVANCING_SECONDS:
            return Progress.WAITING  # it is held back, but prefill would have no KV for it anyway
        if receive is None or not receive.armed or receive.written_at is not None:
            return Progress.QUEUED  # the next move is this engine's
        is_advancing = receive.advanced_at is not None and now < receive.advanced_at + ADVANCING_SECONDS
        return Progress.RECEIVING if is_advancing else Progress.WAITING

    def tick(self, now: float) -> None:
        """Repeats each handoff's message, and gives up those that are past their deadline."""
        for handoff, receive in list(self.receives.items()):
            if receive.deferred_until is not None and now < receive.deferred_until:
                continue
            if now < receive.deadline or (receive.given_up and receive.registered):
                self._send_current_message(handoff, receive)
            elif receive.given_up:
                del self.receives[handoff]
            else:
                self.give_up(handoff, Outcome.EXPIRED, now, fail=True)

    def awaits_notification(self) -> bool:
        """Whether prefill has said that some handoff's writes have ended, and the ranks have yet to see that."""
        return any(receive.written_at is not None for receive in self.receives.values())

    def is_busy(self, now: float) -> bool:
        """Always false. A waiting request keeps the engine awake by itself, and quarantine must not delay a drain."""
        return False

    def quarantined_blocks(self, now: float) -> int:
        return sum(count_blocks(receive.blocks) for receive in self.receives.values() if receive.given_up)

    def _register(self, handoff: str, receive: DecodeHandoff) -> None:
        if receive.armed and receive.ticket is not None and not receive.registered and not receive.given_up:
            receive.registered = True
            self._send_current_message(handoff, receive)

    def _send_current_message(self, handoff: str, receive: DecodeHandoff) -> None:
        message: Message
        receive.deferred_until = None
        if receive.given_up:
            message = Cancel(handoff, receive.ticket if receive.registered else None)
        elif receive.registered:
            assert receive.ticket is not None and receive.blocks is not None
            message = Register(handoff, receive.ticket, receive.blocks, receive.notify)
        else:
            message = Want(handoff, receive.prompt)
        self.effects.append(Send(receive.prefill, message))

    def _settle(self, handoff: str, outcome: Outcome, fail: bool = True) -> None:
        """Ends a handoff and frees its blocks. Call it only with proof that no write can land any more."""
        receive = self.receives.pop(handoff)
        if not receive.given_up:
            self.effects += [Ended(handoff, outcome), Fail(handoff)] if fail else [Ended(handoff, outcome)]
        self._unpin(receive)

    def _unpin(self, receive: DecodeHandoff) -> None:
        if receive.blocks is not None:
            self.effects.append(Unpin(receive.blocks))
        receive.blocks = None
