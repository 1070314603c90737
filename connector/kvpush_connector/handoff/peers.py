"""Remembers the peers that this endpoint has heard from, and decides when one is gone.

There are only two proofs of that. Either another process answers at the peer's address, or Kubernetes reports that its
container has ended. Silence proves nothing: a frozen or cut-off peer can come back and finish a write.
"""

from dataclasses import dataclass

from kvpush_connector.handoff.effects import Send
from kvpush_connector.handoff.messages import Container, Envelope, Message, NotMe, Peer, Ping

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

    def understands(self, peer: Peer, message: Message) -> bool:
        return message.since_version <= self._versions.get(peer, 1)

    def open(self, envelope: Envelope) -> Delivery:
        """Checks whom an envelope is from and for, and says what to do about it."""
        sender, message = envelope.sender, envelope.message
        if envelope.to != self._me:
            return Delivery(() if isinstance(message, NotMe) else (Send(sender, NotMe(envelope.to)),))
        if isinstance(message, NotMe):
            self._forget(message.meant_for)
            return Delivery(gone=message.meant_for)
        # A new id at a known address is no proof, since this may be a late message from the older process. So ask.
        pings: tuple[Send, ...] = ()
        if sender not in self._containers:
            address = (sender.host, sender.port)
            pings = tuple(Send(peer, Ping()) for peer in self._containers if (peer.host, peer.port) == address)
            self._containers[sender], self._versions[sender] = envelope.container, envelope.version
            if len(self._containers) > MAX_PEERS:
                self._forget(next(iter(self._containers)))
        return Delivery(pings, is_ours=True)

    def ended_with(self, pod_uid: str, finished_at: float) -> list[Peer]:
        """Returns the peers that ran in a container which Kubernetes reports as ended, and forgets them.

        Both times are the node's own. The report is rounded down to a second, and the next container's engine takes
        far longer than that to start.
        """
        ended = [
            peer
            for peer, container in self._containers.items()
            if container.pod_uid and container.pod_uid == pod_uid and container.running_at < finished_at + 1
        ]
        for peer in ended:
            self._forget(peer)
        return ended

    def _forget(self, peer: Peer) -> None:
        self._containers.pop(peer, None)
        self._versions.pop(peer, None)
