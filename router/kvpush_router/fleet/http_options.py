"""Follows the flags of the engines that the router must honour in their place. Its own settings go first."""

from collections.abc import Iterable

import msgspec

from kvpush_connector.contract import HttpOptions, Role
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.settings import Settings


class FollowedOptions:
    def __init__(self, settings: Settings) -> None:
        own = {
            "allowed_origins": settings.allowed_origins,
            "keep_alive_seconds": settings.keep_alive_seconds,
            "traces_endpoint": settings.traces_endpoint,
        }
        self._own = {name: value for name, value in own.items() if value is not None}
        self.current = msgspec.structs.replace(HttpOptions(), **self._own)

    def follow(self, endpoints: Iterable[Endpoint]) -> None:
        """Takes those of the newest decode endpoint, or else of a prefill one. With none, it keeps the last."""
        for endpoint in sorted(endpoints, key=lambda each: (each.role is Role.DECODE, each.joined_at), reverse=True):
            if endpoint.identity and endpoint.identity.http:
                self.current = msgspec.structs.replace(endpoint.identity.http, **self._own)
                return
