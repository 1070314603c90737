"""`kvpush router`: runs a router, with its members from flags or from Kubernetes."""

import asyncio

import uvloop

from kvpush_cli.engine_urls import engine_urls
from kvpush_cli.exits import fail
from kvpush_router.fleet.discovery import follow_cluster
from kvpush_router.main import run
from kvpush_router.router import Router
from kvpush_router.settings import Settings


def run_router(settings: Settings, prefill: list[str], decode: list[str], namespace: str, instance: str | None) -> None:
    if bool(instance) == bool(prefill or decode):
        fail("give the engines as --prefill URL and --decode URL, or give --instance NAME, but not both")
    if settings.api_key == "":
        fail("KVPUSH_API_KEY is set but empty")
    members = engine_urls(prefill, decode)

    async def follow_members(router: Router) -> None:
        if instance:
            await follow_cluster(namespace, instance, router.fleet)
        else:
            router.fleet.set_members(members)
            await asyncio.Event().wait()  # they never change

    try:
        uvloop.run(run(settings, follow_members))
    except OSError as error:  # the port is taken, or there is no cluster to log in to
        fail(str(error))
