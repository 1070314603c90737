"""The key that one resource's engines, routers and operator share, and the credentials that are made from it.

The key itself never crosses the network. An HTTP call carries a token that is good only at the address that it was sent
to, so a stranger who takes over an engine's old address learns nothing that opens another.
"""

import hashlib
import hmac
import ipaddress
import os
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

TOKEN_HEADER = "X-KVPush-Token"
KEY_FILE_VARIABLE = "KVPUSH_INTERNAL_KEY_FILE"
KEY_VARIABLE = "KVPUSH_INTERNAL_KEY"  # the launcher sets it, so that all of an engine's processes keep one key
SHORTEST_KEY = 32


@dataclass(frozen=True)
class InternalKey:
    text: str = field(repr=False)

    def __post_init__(self) -> None:
        if len(self.text) < SHORTEST_KEY:
            raise ValueError(f"the internal key must have at least {SHORTEST_KEY} characters")

    @staticmethod
    def read(file: Path) -> "InternalKey":
        """Raises OSError or ValueError."""
        return InternalKey(file.read_text(encoding="utf-8-sig").strip())

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self.text.encode(), purpose.encode(), hashlib.sha256)

    @property
    def fingerprint(self) -> str:
        """Tells two keys apart, and opens nothing."""
        return self.derive("fingerprint").hex()[:8]

    @property
    def metrics_token(self) -> str:
        """Opens only the tenants' series at a router's /metrics."""
        return self.derive("metrics").hex()

    def headers_for(self, host: str) -> dict[str, str]:
        """Returns the header for a call to that host: its IP address, or the name of an engine's first pod."""
        return {TOKEN_HEADER: _token(self, host)}

    def opens(self, own_host: str, offered: str) -> bool:
        return is_same(offered, _token(self, own_host))


def is_same(offered: str, token: str) -> bool:
    """Takes as long whichever character differs."""
    return offered.isascii() and hmac.compare_digest(offered, token)


def is_loopback(own_host: str) -> bool:
    """Takes the address at which a connection arrived. Only the pod itself and a port-forward can reach loopback."""
    address = _as_address(own_host)
    return address is not None and address.is_loopback


@cache
def engines_key() -> InternalKey | None:
    """The key that this engine started with. Outside Kubernetes it may have none, and is then open to all."""
    return InternalKey(os.environ[KEY_VARIABLE]) if KEY_VARIABLE in os.environ else None


@lru_cache(maxsize=4096)
def _token(key: InternalKey, host: str) -> str:
    return key.derive(f"http {_as_address(host) or host}").hex()


@lru_cache(maxsize=64)
def _as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """A server that listens on both families sees an IPv4 address in IPv6's form."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
