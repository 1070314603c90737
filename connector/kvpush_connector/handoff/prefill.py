"""Prefill's side of every handoff. Each event appends to `effects`."""

import itertools
from dataclasses import dataclass

from kvpush_connector.handoff.effects import Effect, Ended, Send, Unpin, Write, count_blocks
from kvpush_connector.handoff.messages import (
    Blocks,
    Cancel,
    Closed,
    Message,
    Offer,
    Outcome,
    Peer,
    Ping,
    Prompt,
    Register,
    Want,
)

STALLED_SECONDS = 5


@dataclass
class Push:
    ticket: int
    expires: float
    prompt: Prompt | None = None  # set once the request has arrived
    computing: bool = False
    blocks: Blocks | None = None  # computed, and pinned
    decode: Peer | None = None  # the first to ask
    wanted: Prompt | None = None
    target: Register | None = None
    writing_since: float | None = None
    outcome: Outcome | None = None  # once set, no write will start

    @property
    def is_closed(self) -> bool:
        return self.outcome is not None and self.writing_since is None

    def is_stalled(self, now: float) -> bool:
        return self.writing_since is not None and now - self.writing_since > STALLED_SECONDS

    def is_writing(self, now: float) -> bool:
        return self.writing_since is not None and not self.is_stalled(now)


class PrefillSide:
    def __init__(self, lease_seconds: float) -> None:
        self.effects: list[Effect] = []
        self.pushes: dict[str, Push] = {}  # a closed one stays for a lease, to answer what is still on its way
        self._lease = lease_seconds
        self._tickets = itertools.count(1)

    def request_arrived(self, handoff: str, prompt: Prompt, now: float) -> bool:
        """False if its KV is not to be pushed: the id is in use, or the handoff was given up before it began."""
        push = self._push(handoff, now)
        if push.prompt or push.outcome:
            return False
        push.prompt, push.computing = prompt, True
        self._offer(handoff, push, now)
        return True

    def request_finished(self, handoff: str, blocks: Blocks | None, now: float) -> None:
        """`blocks` have been pinned for us. None means that the request ended without its KV."""
        push = self.pushes[handoff]
        push.computing, push.blocks, push.expires = False, blocks, now + self._lease
        if push.outcome:
            self._unpin(push)
        elif blocks is None:
            self._close(handoff, push, Outcome.ABORTED, now)
        else:
            self._write(handoff, push, now)

    def write_ended(self, handoff: str, succeeded: bool, now: float) -> None:
        """On every rank."""
        push = self.pushes[handoff]
        push.writing_since = None
        push.outcome = push.outcome or (Outcome.WRITTEN if succeeded else Outcome.WRITE_FAILED)
        self._confirm(handoff, push, now)

    def release(self, handoff: str, now: float) -> None:
        self._close(handoff, self._push(handoff, now), Outcome.CANCELLED, now)

    def peer_gone(self, peer: Peer, now: float) -> None:
        for handoff, push in self.pushes.items():
            if push.decode == peer:
                self._close(handoff, push, Outcome.PEER_GONE, now)

    def receive(self, sender: Peer, message: Message, now: float) -> None:
        if not isinstance(message, Want | Register | Cancel):
            return
        handoff, ticket = message.handoff, None if isinstance(message, Want) else message.ticket
        push = self._push(handoff, now) if ticket is None else self.pushes.get(handoff)
        if push and ticket is None:
            push.decode = push.decode or sender
        if not push or push.decode != sender or ticket not in (None, push.ticket):
            # This ticket is not live, and a push is dropped only when it is not writing.
            self.effects.append(Send(sender, Closed(handoff, ticket, Outcome.REFUSED)))
        elif push.outcome:
            if push.is_closed:
                self.effects.append(Send(sender, Closed(handoff, push.ticket, push.outcome)))
        elif isinstance(message, Cancel):
            self._close(handoff, push, Outcome.CANCELLED, now)
        elif isinstance(message, Want):
            push.expires, push.wanted = now + self._lease, push.wanted or message.prompt
            if message.prompt != push.wanted:
                self._close(handoff, push, Outcome.MISMATCH, now)
            else:
                self._offer(handoff, push, now)
        elif push.prompt and push.prompt == push.wanted:
            push.expires, push.target = now + self._lease, push.target or message
            self._write(handoff, push, now)

    def tick(self, now: float) -> None:
        for handoff, push in list(self.pushes.items()):
            if push.decode and push.is_stalled(now):
                self.effects.append(Send(push.decode, Ping()))
            elif now >= push.expires and push.writing_since is None and not push.computing:
                if push.outcome:
                    del self.pushes[handoff]
                else:
                    self._close(handoff, push, Outcome.EXPIRED, now)

    def is_busy(self, now: float) -> bool:
        """Whether a drain should wait. A stalled write must not hold it up."""
        return any(push.blocks is not None and not push.is_stalled(now) for push in self.pushes.values())

    def quarantined_blocks(self, now: float) -> int:
        return sum(count_blocks(push.blocks) for push in self.pushes.values() if push.is_stalled(now))

    def _push(self, handoff: str, now: float) -> Push:
        if handoff not in self.pushes:
            self.pushes[handoff] = Push(next(self._tickets), now + self._lease)
        return self.pushes[handoff]

    def _offer(self, handoff: str, push: Push, now: float) -> None:
        if push.decode and push.prompt and push.wanted:
            if push.prompt == push.wanted:
                self.effects.append(Send(push.decode, Offer(handoff, push.ticket)))
            else:
                self._close(handoff, push, Outcome.MISMATCH, now)

    def _write(self, handoff: str, push: Push, now: float) -> None:
        if not (push.decode and push.target and push.blocks is not None and push.writing_since is None):
            return
        # Each write that hangs quarantines blocks on both engines, so none follows one that already does.
        if any(other.decode == push.decode and other.is_stalled(now) for other in self.pushes.values()):
            self._close(handoff, push, Outcome.WRITE_FAILED, now)
        else:
            push.writing_since = now
            self.effects.append(Write(push.decode, push.blocks, push.target))

    def _close(self, handoff: str, push: Push, outcome: Outcome, now: float) -> None:
        if push.outcome is None:
            push.outcome = outcome
            if push.is_closed:  # else when its write has ended
                self._confirm(handoff, push, now)

    def _confirm(self, handoff: str, push: Push, now: float) -> None:
        assert push.outcome
        push.expires = now + self._lease
        self._unpin(push)
        self.effects.append(Ended(handoff, push.outcome))
        if push.decode:
            self.effects.append(Send(push.decode, Closed(handoff, push.ticket, push.outcome)))

    def _unpin(self, push: Push) -> None:
        if push.blocks is not None:
            self.effects.append(Unpin(push.blocks))
        push.blocks = push.target = None
