"""`kvpush router`: runs a router, with its members from flags or from Kubernetes."""

import asyncio
import re

import uvloop

from kvpush_cli.engine_urls import engine_urls
from kvpush_cli.exits import fail
from kvpush_common.router_contract import TENANT_NAME
from kvpush_router.fleet.discovery import follow_cluster
from kvpush_router.main import run
from kvpush_router.router import Router
from kvpush_router.settings import Settings


def read_weights(given: list[str]) -> dict[str, int]:
    weights = {}
    for each in given:
        name, _, weight = each.partition("=")
        if not (re.fullmatch(TENANT_NAME, name) and re.fullmatch("[1-9][0-9]{0,5}", weight)):
            fail(f"--tenant-weight takes a tenant's name and a whole number above 0, as in search=3, and not {each!r}")
        weights[name] = int(weight)
    return weights


def run_router(settings: Settings, prefill: list[str], decode: list[str], namespace: str, instance: str | None) -> None:
    if bool(instance) == bool(prefill or decode):
        fail("give the engines as --prefill URL and --decode URL, or give --instance NAME, but not both")
    if settings.api_key == "":
        fail("KVPUSH_API_KEY is set but empty")
    if (settings.tenant_weights or settings.isolate_tenant_caches) and not settings.has_tenants:
        fail("--tenant-weight and --isolate-tenant-caches need --tenant-keys")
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
