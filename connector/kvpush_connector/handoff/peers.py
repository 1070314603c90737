"""Remembers the peers that this endpoint has heard from, and decides when one is gone.

There are only two proofs of that. Either another process answers at the peer's address, or Kubernetes reports that its
container has ended. Silence proves nothing: a frozen or cut-off peer can come back and finish a write.

A prefill endpoint may have ranks in other pods than its core's, and those can outlive the core. So it is gone only when
there is proof for each of its pods.
"""

from dataclasses import dataclass

from kvpush_connector.handoff.effects import Send
from kvpush_connector.handoff.messages import OLDEST_VERSION, Container, Envelope, Message, NotMe, Peer, Ping

MAX_PEERS = 4096


@dataclass(frozen=True)
class Delivery:
    """What to do about one envelope."""

    replies: tuple[Send, ...] = ()
    gone: Peer | None = None
    is_ours: bool = False  # the message should go on to the state machine


class Peers:
    def __init__(self, me: Peer) -> None:
        self._me = me
        self._containers: dict[Peer, Container] = {}
        self._versions: dict[Peer, int] = {}
        self._running: dict[Peer, set[str]] = {}  # the uids of its pods that are not known to have ended

    def understands(self, peer: Peer, message: Message) -> bool:
        return message.since_version <= self._versions.get(peer, OLDEST_VERSION)

    def open(self, envelope: Envelope) -> Delivery:
        """Checks whom an envelope is from and for, and says what to do about it."""
        sender, message = envelope.sender, envelope.message
        if envelope.to != self._me:
            return Delivery(() if isinstance(message, NotMe) else (Send(sender, NotMe(envelope.to)),))
        if isinstance(message, NotMe):
            # A newer process runs at the address, and in each of the sender's pods.
            peer, newer = message.meant_for, envelope.container
            at_address = self._containers[peer].pod_uid if peer in self._containers else ""
            return Delivery(gone=peer if self._ends(peer, {at_address, *_pods_of(newer)}) else None)
        # A new id at a known address is no proof, since this may be a late message from the older process. So ask.
        pings: tuple[Send, ...] = ()
        if sender not in self._containers:
            address = (sender.host, sender.port)
            pings = tuple(Send(peer, Ping()) for peer in self._containers if (peer.host, peer.port) == address)
            self._containers[sender], self._versions[sender] = envelope.container, envelope.version
            self._running[sender] = _pods_of(envelope.container)
            if len(self._containers) > MAX_PEERS:
                self._forget(next(iter(self._containers)))
        return Delivery(pings, is_ours=True)

    def ended_with(self, pod_uid: str, finished_at: float) -> list[Peer]:
        """Takes Kubernetes' report that a container has ended. Returns the peers that are now gone, and forgets them.

        The report is rounded down to a second, and may be by another node's clock than the peer's. The next
        container's engine takes far longer to start than either error.
        """
        ran_there = [
            peer
            for peer, container in self._containers.items()
            if pod_uid and pod_uid in self._running[peer] and container.running_at < finished_at + 1
        ]
        return [peer for peer in ran_there if self._ends(peer, {pod_uid})]

    def _ends(self, peer: Peer, pod_uids: set[str]) -> bool:
        """Notes that the peer's containers in these pods have ended, and returns whether those were its last."""
        running = self._running.get(peer, set())
        running -= pod_uids
        if not running:
            self._forget(peer)
        return not running

    def _forget(self, peer: Peer) -> None:
        for table in (self._containers, self._versions, self._running):
            table.pop(peer, None)


def _pods_of(container: Container) -> set[str]:
    return {container.pod_uid, *container.other_pod_uids}
