"""Prefill's side of every handoff. Each event appends to `effects`."""

import itertools
from dataclasses import dataclass, field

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


@dataclass(frozen=True)
class Writing:
    since: float
    pinned: Blocks


@dataclass
class Push:
    ticket: int
    expires: float
    prompt: Prompt | None = None  # set once the request has arrived
    prompt_blocks: int | None = None  # set if they may be written while the rest is computed
    computing: bool = False
    blocks: Blocks | None = None  # the whole prompt's, pinned, until the last write takes them
    decode: Peer | None = None  # the first to ask
    wanted: Prompt | None = None
    target: Register | None = None
    sent: int = 0  # of the target's blocks
    writes: dict[int, Writing] = field(default_factory=dict)
    outcome: Outcome | None = None  # once set, no write will start

    @property
    def is_closed(self) -> bool:
        return self.outcome is not None and not self.writes

    @property
    def next_block(self) -> int | None:
        """Its place in the prompt. Decode registers the prompt's end: all that it has not cached."""
        if self.outcome or self.prompt_blocks is None or self.target is None or len(self.target.blocks) != 1:
            return None
        first = self.prompt_blocks - len(self.target.blocks[0])
        return first + self.sent if first >= 0 else None

    def is_stalled(self, now: float) -> bool:
        return any(now - write.since > STALLED_SECONDS for write in self.writes.values())

    def is_writing(self, now: float) -> bool:
        return bool(self.writes) and not self.is_stalled(now)


class PrefillSide:
    def __init__(self, lease_seconds: float) -> None:
        self.effects: list[Effect] = []
        self.pushes: dict[str, Push] = {}  # those that are not closed
        self._closed: dict[str, Push] = {}  # each stays for a lease, to answer what is still on its way
        self._lease = lease_seconds
        self._numbers = itertools.count(1)

    def request_arrived(self, handoff: str, prompt: Prompt, prompt_blocks: int | None, now: float) -> bool:
        """False if its KV is not to be pushed: the id is in use, or the handoff was given up before it began."""
        push = self._push(handoff, now)
        if push.prompt or push.outcome:
            return False
        push.prompt, push.prompt_blocks, push.computing = prompt, prompt_blocks, True
        self._offer(handoff, push, now)
        return True

    def chunk_wanted(self, handoff: str, computed_blocks: int) -> range:
        """The places in the prompt of the blocks to write now. The last is kept for the final write."""
        push = self.pushes.get(handoff)
        if push is None or push.prompt_blocks is None or (start := push.next_block) is None:
            return range(0)
        return range(start, min(computed_blocks, push.prompt_blocks - 1))

    def chunk_computed(self, handoff: str, blocks: Blocks, now: float) -> None:
        """`blocks` are those of `chunk_wanted`, and have been pinned for us."""
        push = self.pushes[handoff]
        assert push.target
        target = push.target.blocks[0][push.sent : push.sent + len(blocks[0])]
        self._write(handoff, push, blocks, blocks, (target,), now)

    def request_finished(self, handoff: str, blocks: Blocks | None, now: float) -> bool:
        """`blocks` have been pinned for us; None means that it has no KV. False if the handoff has failed."""
        push = self._push(handoff, now)
        push.computing, push.blocks, push.expires = False, blocks, now + self._lease
        if push.outcome:
            self._unpin(push)
        elif blocks is None:
            self._close(handoff, push, Outcome.ABORTED, now)
        else:
            self._write_the_rest(handoff, push, now)
        return push.outcome is None

    def write_ended(self, handoff: str, number: int, succeeded: bool, now: float) -> None:
        """On every rank."""
        push = self.pushes[handoff]
        self.effects.append(Unpin(push.writes.pop(number).pinned))
        if not succeeded:
            push.outcome = push.outcome or Outcome.WRITE_FAILED
        elif push.target and push.sent == count_blocks(push.target.blocks) and not push.writes:
            push.outcome = push.outcome or Outcome.WRITTEN
        if push.is_closed:
            self._confirm(handoff, push, now)

    def release(self, handoff: str, now: float) -> None:
        self._close(handoff, self._push(handoff, now), Outcome.CANCELLED, now)

    def peer_gone(self, peer: Peer, now: float) -> None:
        for handoff, push in list(self.pushes.items()):
            if push.decode == peer:
                self._close(handoff, push, Outcome.PEER_GONE, now)

    def receive(self, sender: Peer, message: Message, now: float) -> None:
        if not isinstance(message, Want | Register | Cancel):
            return
        handoff, ticket = message.handoff, None if isinstance(message, Want) else message.ticket
        push = self._push(handoff, now) if ticket is None else self._find(handoff)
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
            self._write_the_rest(handoff, push, now)

    def tick(self, now: float) -> None:
        for handoff, push in list(self.pushes.items()):
            if push.decode and push.is_stalled(now):
                self.effects.append(Send(push.decode, Ping()))
            elif now >= push.expires and not push.writes and not push.computing:
                self._close(handoff, push, Outcome.EXPIRED, now)
        self._closed = {handoff: push for handoff, push in self._closed.items() if now < push.expires or push.computing}

    def is_empty(self) -> bool:
        return not self.pushes and not self._closed

    def is_busy(self, now: float) -> bool:
        """Whether a drain should wait. A stalled write must not hold it up."""
        return any(push.blocks is not None or push.is_writing(now) for push in self.pushes.values())

    def quarantined_blocks(self, now: float) -> int:
        stalled = [write for push in self.pushes.values() if push.is_stalled(now) for write in push.writes.values()]
        return len({block for write in stalled for group in write.pinned for block in group})

    def _find(self, handoff: str) -> Push | None:
        return self.pushes.get(handoff) or self._closed.get(handoff)

    def _push(self, handoff: str, now: float) -> Push:
        return self._find(handoff) or self.pushes.setdefault(handoff, Push(next(self._numbers), now + self._lease))

    def _offer(self, handoff: str, push: Push, now: float) -> None:
        if push.decode and push.prompt and push.wanted:
            if push.prompt == push.wanted:
                self.effects.append(Send(push.decode, Offer(handoff, push.ticket)))
            else:
                self._close(handoff, push, Outcome.MISMATCH, now)

    def _write_the_rest(self, handoff: str, push: Push, now: float) -> None:
        if push.target is None or (pinned := push.blocks) is None:
            return
        push.blocks, start = None, push.next_block
        if start is None:  # vLLM lines the two lists up, as the layout requires
            self._write(handoff, push, pinned, pinned, push.target.blocks, now)
        else:
            self._write(handoff, push, pinned, (pinned[0][start:],), (push.target.blocks[0][push.sent :],), now)

    def _write(self, handoff: str, push: Push, pinned: Blocks, source: Blocks, target: Blocks, now: float) -> None:
        assert push.decode and push.target
        # Each write that hangs quarantines blocks on both engines, so none follows one that already does.
        if any(other.decode == push.decode and other.is_stalled(now) for other in self.pushes.values()):
            self.effects.append(Unpin(pinned))
            self._close(handoff, push, Outcome.WRITE_FAILED, now)
            return
        number = next(self._numbers)
        push.writes[number] = Writing(now, pinned)
        push.sent += count_blocks(target)
        self.effects.append(Write(handoff, number, push.decode, source, target, push.target.notify))

    def _close(self, handoff: str, push: Push, outcome: Outcome, now: float) -> None:
        if push.outcome is None:
            push.outcome = outcome
            self._unpin(push)
            if push.is_closed:  # else when its writes have ended
                self._confirm(handoff, push, now)

    def _confirm(self, handoff: str, push: Push, now: float) -> None:
        assert push.outcome
        push.expires, push.target = now + self._lease, None
        self._closed[handoff] = self.pushes.pop(handoff)
        self._unpin(push)
        self.effects.append(Ended(handoff, push.outcome))
        if push.decode:
            self.effects.append(Send(push.decode, Closed(handoff, push.ticket, push.outcome)))

    def _unpin(self, push: Push) -> None:
        if push.blocks is not None:
            self.effects.append(Unpin(push.blocks))
        push.blocks = None
