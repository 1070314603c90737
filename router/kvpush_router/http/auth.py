"""Finds whose key a request has. It does no I/O."""

import hashlib
from collections.abc import Iterable, Mapping

from aiohttp import web

DEFAULT_TENANT = "default"  # of the keys that are not a tenant's own
KEY_NEEDED = "A valid API key is needed, as `Authorization: Bearer KEY` or `X-Api-Key: KEY`."


class Keyring:
    def __init__(self, tenant_keys: Mapping[str, Iterable[bytes]], shared_keys: Iterable[bytes]) -> None:
        """A key that two tenants have is left out, since there is no telling whose requests it brings."""
        holders: dict[bytes, set[str]] = {}
        for tenant, keys in tenant_keys.items():
            for key in keys:
                holders.setdefault(_digest(key), set()).add(tenant)
        self.conflicts = sorted({tuple(sorted(each)) for each in holders.values() if len(each) > 1})
        holders = {_digest(key): {DEFAULT_TENANT} for key in shared_keys} | holders
        self._tenants = {digest: min(each) for digest, each in holders.items() if len(each) == 1}
        self.tenants = frozenset(self._tenants.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keyring) and (self._tenants, self.conflicts) == (other._tenants, other.conflicts)

    def tenant_of(self, http: web.Request) -> str | None:
        """Accepts the key in OpenAI's header or in Anthropic's."""
        scheme, _, token = http.headers.get("Authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", http.headers.get("X-Api-Key", ""))
        found = (self._tenants.get(_digest(key.strip().encode(errors="surrogateescape"))) for key in offered if key)
        return next(filter(None, found), None)


def _digest(key: bytes) -> bytes:
    """Keys are looked up by digest, so that the time of a lookup says nothing about them."""
    return hashlib.sha256(key).digest()
