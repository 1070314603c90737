"""Who this engine has heard from, and the only two proofs that one of them is gone."""

from dataclasses import dataclass

from kvpush_connector.handoff.effects import Send
from kvpush_connector.handoff.messages import Container, Envelope, Message, NotMe, Peer, Ping

MAX_PEERS = 4096


@dataclass(frozen=True)
class Delivery:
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
        sender, message = envelope.sender, envelope.message
        if envelope.to != self._me:
            return Delivery(() if isinstance(message, NotMe) else (Send(sender, NotMe(envelope.to)),))
        if isinstance(message, NotMe):
            self._forget(message.meant_for)
            return Delivery(gone=message.meant_for)
        # A new id at a known address only prompts the question, since its message may be the older one, delayed.
        pings: tuple[Send, ...] = ()
        if sender not in self._containers:
            address = (sender.host, sender.port)
            pings = tuple(Send(peer, Ping()) for peer in self._containers if (peer.host, peer.port) == address)
            self._containers[sender], self._versions[sender] = envelope.container, envelope.version
            if len(self._containers) > MAX_PEERS:
                self._forget(next(iter(self._containers)))
        return Delivery(pings, is_ours=True)

    def ended_with(self, pod_uid: str, finished_at: float) -> list[Peer]:
        """The peers that ran in a container which Kubernetes reports ended.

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
