"""How the operator and the routers name and call a pod. They compare these URLs as text, so both make them here."""

from yarl import URL

from kvpush_connector.internal_key import InternalKey


def http_url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def credentials_for(url: str, key: InternalKey | None) -> dict[str, str]:
    """Returns the headers that open the pod at that URL."""
    return key.headers_for(URL(url).host or "") if key else {}
