"""Reads the engines' addresses from --prefill and --decode."""

from yarl import URL

from kvpush_cli.exits import fail
from kvpush_connector.contract import Role


def engine_urls(prefill: list[str], decode: list[str]) -> dict[str, Role]:
    members = {base_url(url): Role.PREFILL for url in prefill} | {base_url(url): Role.DECODE for url in decode}
    if any(members[base_url(url)] is Role.DECODE for url in prefill):
        fail("one engine cannot be both --prefill and --decode")
    return members


def base_url(text: str) -> str:
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.path.rstrip("/") not in ("", "/v1") or url.query:
        fail(f"{text!r} is not a server's address: write it as http://HOST:PORT")
    return str(url.origin())
