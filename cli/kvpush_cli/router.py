"""`kvpush router`: runs a router, with its members from flags or from Kubernetes. Also `kvpush model-router`."""

import asyncio
import ipaddress
import re
from pathlib import Path

import uvloop
from yarl import URL

from kvpush_cli.engine_urls import base_url, engine_urls
from kvpush_cli.exits import fail
from kvpush_common.router_contract import TENANT_NAME
from kvpush_connector.internal_key import InternalKey
from kvpush_router.fleet.discovery import follow_cluster
from kvpush_router.fleet.intent import Intent
from kvpush_router.main import run, run_model_router
from kvpush_router.router import Router
from kvpush_router.settings import Quota, Settings

LOOPBACK = "127.0.0.1", "::1", "localhost"


def read_by_tenant(flag: str, given: list[str] | None) -> dict[str, int]:
    numbers = {}
    for each in given or ():
        name, _, number = each.partition("=")
        if not (re.fullmatch(TENANT_NAME, name) and re.fullmatch("[1-9][0-9]{0,12}", number)):
            fail(f"{flag} takes a tenant's name and a whole number above 0, as in search=3, and not {each!r}")
        numbers[name] = int(number)
    return numbers


def read_quotas(tokens_per_minute: list[str] | None, max_concurrent_requests: list[str] | None) -> dict[str, Quota]:
    tokens = read_by_tenant("--tenant-tokens-per-minute", tokens_per_minute)
    requests = read_by_tenant("--tenant-max-concurrent-requests", max_concurrent_requests)
    return {name: Quota(tokens.get(name), requests.get(name)) for name in tokens | requests}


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


def run_router(
    settings: Settings, prefill: list[str], decode: list[str], peers: list[str], namespace: str, instance: str | None
) -> None:
    if bool(instance) == bool(prefill or decode):
        fail("give the engines as --prefill URL and --decode URL, or give --instance NAME, but not both")
    if settings.api_key == "":
        fail("KVPUSH_API_KEY is set but empty")
    if settings.api_key_file and not instance and not settings.api_key_file.exists():  # a Secret may yet come
        fail(f"--api-key-file: {settings.api_key_file} does not exist")
    if settings.tenant_weights and not settings.has_tenants:
        fail("--tenant-weight needs --tenant-keys")
    if settings.tenant_quotas and not settings.has_tenants:
        fail("a quota needs --tenant-keys")
    if peers and instance:
        fail("--peer is not needed with --instance, which finds the other routers")
    if bool(settings.tls_cert_file) != bool(settings.tls_key_file):
        fail("give both --tls-cert-file and --tls-key-file, or neither")
    members, peer_urls = engine_urls(prefill, decode), list(map(base_url, peers))
    if settings.internal_key and (named := next(filter(_has_host_name, [*members, *peer_urls]), None)):
        fail(f"with an internal key, tokens are tied to each server's own IP address, so give that and not {named}")
    if not settings.internal_key and (far := next((it for it in peer_urls if URL(it).host not in LOOPBACK), None)):
        fail(f"the peer {far} would refuse this router's counts. Give all routers the same --internal-key-file")

    async def follow_members(router: Router) -> None:
        if instance:
            await follow_cluster(
                namespace, instance, router.fleet, router.peers.set_peers if settings.tenant_quotas else None
            )
        else:
            router.peers.set_peers(dict.fromkeys(peer_urls, True))
            router.fleet.set_members(members, Intent(has_one_role=not (prefill and decode)))
            await asyncio.Event().wait()  # they never change

    try:
        uvloop.run(run(settings, follow_members))
    except OSError as error:  # the port is taken, the certificate is bad, or there is no cluster to log in to
        fail(str(error))


def route_by_model(settings: Settings, given: list[str]) -> None:
    models: dict[str, list[str]] = {}
    for each in given:
        if not (found := re.fullmatch("(.+)=(https?://[^=]+)", each)):
            fail(f"--model takes a model's name and its Service, as in qwen=http://qwen:8000, and not {each!r}")
        models.setdefault(found[1], []).append(base_url(found[2]))
    try:
        uvloop.run(run_model_router(settings, models))
    except OSError as error:  # the port is taken
        fail(str(error))
