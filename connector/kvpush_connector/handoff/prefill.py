"""Prefill's side of every handoff. Each public method takes one event, and appends what must be done to `effects`.

Prefill's own request and decode's Want can arrive in either order, and whichever is first starts the handoff:

    open      It waits for both. If their prompts match, it offers decode a ticket.
    writing   Decode has registered its blocks. Each chunk is written as it is computed, and the rest at the end.
    closing   It has an outcome, so no write will start, but some are still running. Their blocks stay pinned.
    closed    Every write has ended. Only now is Closed sent, because decode takes it as proof.

A finished prompt that decode stops asking for is closed when its lease runs out. A closed handoff is remembered for one
more lease, to answer messages that are still on their way.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvpush_connector.handoff.effects import Effect, Ended, Send, StopWriting, Unpin, Write, count_blocks
from kvpush_connector.handoff.messages import (
    Advancing,
    Blocks,
    CacheCounts,
    Cached,
    Cancel,
    Closed,
    FirstToken,
    Message,
    Offer,
    Outcome,
    Peer,
    Ping,
    Prompt,
    Register,
    SampledToken,
    Want,
)

STALLED_SECONDS = 5
FIRST_TRIAL_SECONDS = 15  # after a peer's writes have stalled; each later trial waits twice as long


@dataclass
class PrefillHandoff:
    """The state of one handoff."""

    ticket: int
    expires: float
    prompt: Prompt | None = None  # set once the request has arrived
    # How many blocks the prompt has in each cache group that may be written while the rest is computed; else None.
    prompt_blocks: Sequence[int | None] = ()
    computing: bool = False
    blocks: Blocks | None = None  # the whole prompt's, pinned, until the last write takes them
    first_token: SampledToken | None = None
    cache_counts: CacheCounts | None = None
    decode: Peer | None = None  # the first to ask
    wanted: Prompt | None = None
    target: Register | None = None
    sent: list[int] = field(default_factory=list)  # how many of the target's blocks, in each group
    writes: dict[int, Blocks] = field(default_factory=dict)  # what each has pinned, by its number
    advanced_at: float = -math.inf  # when its writes last made progress, or began
    is_overtaken: bool = False  # it has stalled, and yet the peer has taken a later write
    outcome: Outcome | None = None  # once set, no write will start

    @property
    def is_closed(self) -> bool:
        return self.outcome is not None and not self.writes

    def next_block(self, group: int) -> int | None:
        """Returns the index in the prompt of the next block to write, or None if this group cannot be written yet.

        Decode registers only the blocks that it has not cached, which are the prompt's last ones.
        """
        total = self.prompt_blocks[group]
        if self.outcome or total is None or self.target is None or len(self.target.blocks) != len(self.prompt_blocks):
            return None
        first = total - len(self.target.blocks[group])
        return first + self.sent[group] if first >= 0 else None

    def unsent_targets(self) -> Blocks:
        assert self.target
        return tuple(blocks[sent:] for blocks, sent in zip(self.target.blocks, self.sent, strict=True))

    def is_advancing(self, now: float) -> bool:
        return now - self.advanced_at <= STALLED_SECONDS

    def is_stalled(self, now: float) -> bool:
        return bool(self.writes) and not self.is_advancing(now)

    def is_writing(self, now: float) -> bool:
        return bool(self.writes) and not self.is_stalled(now)


class PrefillSide:
    def __init__(self, lease_seconds: float) -> None:
        self.effects: list[Effect] = []
        self.pushes: dict[str, PrefillHandoff] = {}  # those that are not closed
        self._closed: dict[str, PrefillHandoff] = {}  # each stays for a lease, to answer what is still on its way
        self._lease = lease_seconds
        self._numbers = itertools.count(1)

    def request_arrived(self, handoff: str, prompt: Prompt, prompt_blocks: Sequence[int | None], now: float) -> bool:
        """Takes prefill's own request. Returns false if its id is in use, or its handoff has ended already."""
        push = self._push(handoff, now)
        if push.prompt or push.outcome:
            return False
        push.prompt, push.prompt_blocks, push.computing = prompt, prompt_blocks, True
        self._offer(handoff, push, now)
        return True

    def is_cancelled(self, handoff: str) -> bool:
        """Whether nobody wants the KV. That is not a failure: decode may have the whole prompt cached."""
        push = self._find(handoff)
        return push is not None and push.outcome is Outcome.CANCELLED

    def awaits_room(self, handoff: str) -> bool:
        """Whether the handoff is open, and decode has yet to register blocks for it."""
        push = self.pushes.get(handoff)
        return push is not None and push.outcome is None and push.target is None

    def chunk_wanted(self, handoff: str, computed_blocks: Sequence[int]) -> list[range]:
        """Returns the indexes of the blocks to write now, in each cache group.

        The prompt's last block is always left for the final write.
        """
        places = [range(0)] * len(computed_blocks)
        if push := self.pushes.get(handoff):
            for group, total in enumerate(push.prompt_blocks):
                if total is not None and (start := push.next_block(group)) is not None:
                    places[group] = range(start, min(computed_blocks[group], total - 1))
        return places

    def chunk_computed(self, handoff: str, blocks: Blocks, now: float) -> None:
        """Writes the blocks that `chunk_wanted` asked for. The caller has pinned them."""
        push = self.pushes[handoff]
        target = tuple(unsent[: len(group)] for unsent, group in zip(push.unsent_targets(), blocks, strict=True))
        self._write(handoff, push, blocks, target, now)

    def request_finished(
        self,
        handoff: str,
        blocks: Blocks | None,
        now: float,
        first_token: SampledToken | None = None,
        cache_counts: CacheCounts | None = None,
    ) -> bool:
        """Takes the prompt's pinned blocks, or None if it has no KV. Returns false if the handoff has failed."""
        push = self._push(handoff, now)
        push.computing, push.blocks, push.expires = False, blocks, now + self._lease
        push.first_token, push.cache_counts = first_token, cache_counts
        if push.outcome:
            self._unpin(push)
        elif blocks is None:
            self._close(handoff, push, Outcome.ABORTED, now)
        else:
            self._write_the_rest(handoff, push, now)
        return push.outcome in (None, Outcome.CANCELLED)

    def writes_advanced(self, handoffs: Iterable[str], now: float) -> None:
        """Notes progress: part of a write has landed for each of these handoffs, or for one ahead of it in line."""
        advanced = [push for handoff in handoffs if (push := self.pushes.get(handoff))]
        for push in advanced:
            push.advanced_at, push.is_overtaken = now, False
        peers = {push.decode for push in advanced}
        for push in self.pushes.values():
            push.is_overtaken |= push.decode in peers and push.is_stalled(now)

    def write_ended(self, handoff: str, number: int, failure: Outcome | None, now: float) -> None:
        """Takes the result of a write that has ended on every rank."""
        push = self.pushes[handoff]
        self.effects.append(Unpin(push.writes.pop(number)))
        if not failure and not push.outcome:
            self.writes_advanced([handoff], now)
        if push.outcome:
            if push.is_closed:
                self._confirm(handoff, push, now)
        elif failure:
            self._close(handoff, push, failure, now)
        elif not push.writes and not count_blocks(push.unsent_targets()):
            self._close(handoff, push, Outcome.WRITTEN, now)

    def release(self, handoff: str, now: float) -> None:
        """Cancels a handoff because the router says that decode will never ask for it."""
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
            push.expires = now + self._lease
            if push.target is None:
                push.target, push.sent = message, [0] * len(message.blocks)
            elif push.is_advancing(now):
                self.effects.append(Send(sender, Advancing(handoff, push.ticket)))
            self._write_the_rest(handoff, push, now)

    def tick(self, now: float) -> None:
        """Pings the peers of stalled writes, in case they are gone, and closes handoffs whose lease has run out."""
        for handoff, push in list(self.pushes.items()):
            if push.decode and push.is_stalled(now):
                self.effects.append(Send(push.decode, Ping()))
            elif now >= push.expires and not push.writes and not push.computing:
                self._close(handoff, push, Outcome.EXPIRED, now)
        self._closed = {handoff: push for handoff, push in self._closed.items() if now < push.expires or push.computing}

    def is_busy(self, now: float) -> bool:
        """Whether a drain should wait. A stalled write must not hold it up."""
        return any(push.blocks is not None or push.is_writing(now) for push in self.pushes.values())

    def quarantined_blocks(self, now: float) -> int:
        stalled = [write for push in self.pushes.values() if push.is_stalled(now) for write in push.writes.values()]
        return len({block for write in stalled for group in write for block in group})

    def _find(self, handoff: str) -> PrefillHandoff | None:
        return self.pushes.get(handoff) or self._closed.get(handoff)

    def _push(self, handoff: str, now: float) -> PrefillHandoff:
        return self._find(handoff) or self.pushes.setdefault(
            handoff, PrefillHandoff(next(self._numbers), now + self._lease)
        )

    def _offer(self, handoff: str, push: PrefillHandoff, now: float) -> None:
        if push.decode and push.prompt and push.wanted:
            if push.prompt == push.wanted:
                self.effects.append(Send(push.decode, Offer(handoff, push.ticket)))
            else:
                self._close(handoff, push, Outcome.MISMATCH, now)

    def _write_the_rest(self, handoff: str, push: PrefillHandoff, now: float) -> None:
        """Starts the final write. Source and target both end with the prompt, so ranks align them from the end."""
        if push.target and (pinned := push.blocks) is not None:
            push.blocks = None
            before = len(self.effects)
            self._write(handoff, push, pinned, push.unsent_targets(), now)
            if push.decode and not push.outcome:
                # These go ahead of the write, whose thread would hold them up. The token's output needs the counts.
                news: list[Message] = [Cached(handoff, push.ticket, push.cache_counts)] if push.cache_counts else []
                news += [FirstToken(handoff, push.ticket, push.first_token)] if push.first_token else []
                self.effects[before:before] = [Send(push.decode, each) for each in news]

    def _write(self, handoff: str, push: PrefillHandoff, source: Blocks, target: Blocks, now: float) -> None:
        assert push.decode and push.target
        if push.is_stalled(now) or not self._may_write_to(push.decode, now):
            self.effects.append(Unpin(source))
            self._close(handoff, push, Outcome.WRITE_FAILED, now)
            return
        number = next(self._numbers)
        if not push.writes:
            push.advanced_at = now
        push.writes[number] = source
        push.sent = [sent + len(group) for sent, group in zip(push.sent, target, strict=True)]
        self.effects.append(Write(handoff, number, push.decode, source, target, push.target.notify))

    def _may_write_to(self, peer: Peer, now: float) -> bool:
        """Whether a new write may go to this peer. After a stall, only an occasional trial may.

        Each write that hangs quarantines blocks on both engines. But trials are needed, because NIXL can lose a write's
        error. That write then never ends, although the link has healed.
        """
        to_peer = [push for push in self.pushes.values() if push.decode == peer and not push.is_overtaken]
        stalled_at = [push.advanced_at for push in to_peer if push.is_stalled(now)]
        if not stalled_at:
            return True
        pause = max(FIRST_TRIAL_SECONDS, max(stalled_at) - min(stalled_at))
        return now > max(stalled_at) + pause and not any(push.is_writing(now) for push in to_peer)

    def _close(self, handoff: str, push: PrefillHandoff, outcome: Outcome, now: float) -> None:
        if push.outcome is None:
            push.outcome = outcome
            self._unpin(push)
            if push.is_closed:
                self._confirm(handoff, push, now)
            else:  # it is confirmed when its writes have ended
                self.effects.append(StopWriting(handoff))

    def _confirm(self, handoff: str, push: PrefillHandoff, now: float) -> None:
        assert push.outcome
        push.expires, push.target = now + self._lease, None
        self._closed[handoff] = self.pushes.pop(handoff)
        self._unpin(push)
        self.effects.append(Ended(handoff, push.outcome))
        if push.decode:
            self.effects.append(Send(push.decode, Closed(handoff, push.ticket, push.outcome)))

    def _unpin(self, push: PrefillHandoff) -> None:
        if push.blocks is not None:
            self.effects.append(Unpin(push.blocks))
        push.blocks = None
