"""The view of a node."""

from kvpush_connector.contract import Topology
from kvpush_operator.api import profiles
from kvpush_operator.views.base import Object


class Node(Object, frozen=True):
    @property
    def topology(self) -> Topology:
        return Topology(
            node=self.name,
            zone=self.label(profiles.ZONE_LABEL) or None,
            zone_id=self.label(profiles.ZONE_ID_LABEL) or None,
            network_layers=tuple(filter(None, map(self.label, profiles.NETWORK_LAYER_LABELS))),
        )
