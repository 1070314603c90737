"""`kvpush router`: runs a router, with its members from flags or from Kubernetes."""

import asyncio
import ipaddress
import re
from pathlib import Path

import uvloop
from yarl import URL

from kvpush_cli.engine_urls import engine_urls
from kvpush_cli.exits import fail
from kvpush_common.router_contract import TENANT_NAME
from kvpush_connector.internal_key import InternalKey
from kvpush_router.fleet.discovery import follow_cluster
from kvpush_router.fleet.snapshot import Intent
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


def read_internal_key(file: Path | None) -> InternalKey | None:
    try:
        return InternalKey.read(file) if file else None
    except (OSError, ValueError) as error:
        fail(f"--internal-key-file: {error}")


def _has_host_name(url: str) -> bool:
    try:
        ipaddress.ip_address(host := URL(url).host or "")
    except ValueError:
        return host != "localhost"
    return False


def run_router(settings: Settings, prefill: list[str], decode: list[str], namespace: str, instance: str | None) -> None:
    if bool(instance) == bool(prefill or decode):
        fail("give the engines as --prefill URL and --decode URL, or give --instance NAME, but not both")
    if settings.api_key == "":
        fail("KVPUSH_API_KEY is set but empty")
    if settings.api_key_file and not instance and not settings.api_key_file.exists():  # a Secret may yet come
        fail(f"--api-key-file: {settings.api_key_file} does not exist")
    if settings.tenant_weights and not settings.has_tenants:
        fail("--tenant-weight needs --tenant-keys")
    if bool(settings.tls_cert_file) != bool(settings.tls_key_file):
        fail("give both --tls-cert-file and --tls-key-file, or neither")
    members = engine_urls(prefill, decode)
    if settings.internal_key and (named := next(filter(_has_host_name, members), None)):
        fail(f"with an internal key, tokens are tied to engines' own IP addresses, so give those and not {named}")

    async def follow_members(router: Router) -> None:
        if instance:
            await follow_cluster(namespace, instance, router.fleet)
        else:
            router.fleet.set_members(members, Intent(has_one_role=not (prefill and decode)))
            await asyncio.Event().wait()  # they never change

    try:
        uvloop.run(run(settings, follow_members))
    except OSError as error:  # the port is taken, the certificate is bad, or there is no cluster to log in to
        fail(str(error))
