"""`kvpush router`."""

import asyncio

import uvloop
from yarl import URL

from kvpush_cli.exits import fail
from kvpush_connector.contract import Role
from kvpush_router.discovery import follow_cluster
from kvpush_router.main import run
from kvpush_router.server import Router
from kvpush_router.settings import Settings


def run_router(settings: Settings, prefill: list[str], decode: list[str], namespace: str, instance: str | None) -> None:
    if bool(instance) == bool(prefill or decode):
        fail("give the engines as --prefill URL and --decode URL, or give --instance NAME, but not both")
    if settings.api_key == "":
        fail("KVPUSH_API_KEY is set but empty")
    members = {_base_url(url): Role.PREFILL for url in prefill} | {_base_url(url): Role.DECODE for url in decode}
    if any(members[_base_url(url)] is Role.DECODE for url in prefill):
        fail("one engine cannot be both --prefill and --decode")

    async def follow_members(router: Router) -> None:
        if instance:
            await follow_cluster(namespace, instance, router)
        else:
            router.fleet.set_members(members)
            await asyncio.Event().wait()  # they never change

    try:
        uvloop.run(run(settings, follow_members))
    except OSError as error:  # the port is taken, or there is no cluster to log in to
        fail(str(error))


def _base_url(text: str) -> str:
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.path.rstrip("/") not in ("", "/v1") or url.query:
        fail(f"{text!r} is not an engine's address: write it as http://HOST:PORT")
    return str(url.origin())
