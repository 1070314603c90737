"""Keeps the router's keys up to date with their files. In a pod, those are Secrets that the kubelet keeps current."""

import asyncio
import codecs
import logging
import re
from pathlib import Path
from typing import NoReturn

from aiohttp import web

from kvpush_common.router_contract import TENANT_NAME
from kvpush_router.http.auth import Keyring
from kvpush_router.settings import Settings

log = logging.getLogger(__name__)

POLL_SECONDS = 1
NO_KEYS = (
    "The router has no API key, so it refuses every request. Its key Secret is missing or empty, or cannot be read."
)


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.are_needed = bool(settings.api_key is not None or settings.api_key_file or settings.has_tenants)
        self.keyring, self._problems = Keyring({}, ()), list[str]()
        if self.are_needed:
            self._use(*read_keys(settings))

    @property
    def refusal(self) -> str | None:
        return NO_KEYS if self.are_needed and not self.keyring.tenants else None

    def tenant_of(self, http: web.Request) -> str | None:
        """Returns None if the request is not authorized. The name is empty if the router has no tenants."""
        if not self.are_needed:
            return ""
        tenant = self.keyring.tenant_of(http)
        return "" if tenant and not self._settings.has_tenants else tenant

    async def follow(self) -> NoReturn:
        """A change counts once two readings agree, so a file that is caught half written fails no request."""
        before = self.keyring, self._problems
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = await asyncio.to_thread(read_keys, self._settings)
            if now == before and now != (self.keyring, self._problems):
                self._use(*now)
            before = now

    def _use(self, keyring: Keyring, problems: list[str]) -> None:
        self.keyring, self._problems = keyring, problems
        log.info("keys read", extra={"tenants": len(keyring.tenants)})
        for problem in filter(None, (*problems, self.refusal)):
            log.error("keys are missing", extra={"error": problem})


def read_keys(settings: Settings) -> tuple[Keyring, list[str]]:
    """Also returns what is wrong. Whatever cannot be read gives no keys."""
    problems: list[str] = []

    def keys_in(file: Path, may_be_a_phrase: bool = False) -> list[bytes]:
        try:
            lines = file.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
        except OSError as error:
            problems.append(str(error))
            return []
        keys = [key for line in lines if (key := line.strip())]
        if any(b"\0" in key for key in keys):
            problems.append(f"{file} is not UTF-8 text")
            return []
        is_one_line, keys = len(keys) == 1, [key for key in keys if not key.startswith(b"#")]
        if may_be_a_phrase and is_one_line:
            return keys
        if any(len(key.split()) > 1 for key in keys):
            problems.append(f"{file} has a line with a space in it, which is no key")
        return [key for key in keys if len(key.split()) == 1]

    tenant_keys = {}
    try:
        files = sorted(settings.tenant_keys_folder.iterdir()) if settings.tenant_keys_folder else []
    except OSError as error:
        files = []
        problems.append(str(error))
    for file in files:
        if re.fullmatch(TENANT_NAME, file.name):
            tenant_keys[file.name] = keys_in(file)
        elif not file.name.startswith(".."):  # the kubelet's own
            problems.append(f"{file} is left out: a tenant's name must match {TENANT_NAME}")
    # The Secret of apiKeySecretRef may be one line with spaces in it, as a passphrase is.
    shared = keys_in(settings.api_key_file, may_be_a_phrase=True) if settings.api_key_file else []
    keyring = Keyring(tenant_keys, [*shared, *([settings.api_key.encode()] if settings.api_key else [])])
    problems += [f"{' and '.join(each)} have the same key, which is refused" for each in keyring.conflicts]
    if settings.has_tenants:
        listed = dict.fromkeys(settings.tenant_quotas, "quota") | dict.fromkeys(settings.tenant_weights, "weight")
        problems += [f"{name} has a {what}, and no key" for name, what in listed.items() if name not in keyring.tenants]
    return keyring, problems
