"""Keeps the router's certificate up to date with its files. In a pod, the kubelet keeps those current."""

import asyncio
import logging
import ssl
from pathlib import Path
from typing import NoReturn

log = logging.getLogger(__name__)

POLL_SECONDS = 1


class Certificate:
    def __init__(self, cert_file: Path, key_file: Path) -> None:
        """Raises OSError if the files hold no certificate with its key."""
        self._files = cert_file, key_file
        self._read, self._current = self._read_files(), self._load()
        self.context = self._load()  # the listener's. It hands each new connection on to the current one
        self.context.sni_callback = self._use_current

    async def follow(self) -> NoReturn:
        """While the files are unusable, as between the writes of the two, the last good certificate stays."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if (read := await asyncio.to_thread(self._read_files)) != self._read:
                self._read = read
                try:
                    self._current = await asyncio.to_thread(self._load)
                except OSError as error:
                    log.error("the new certificate is not used", extra={"error": str(error)})
                else:
                    log.info("certificate read")

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> None:
        connection.context = self._current

    def _read_files(self) -> list[bytes]:
        try:
            return [file.read_bytes() for file in self._files]
        except OSError:
            return []  # `_load` says why

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(*self._files, password="")  # or OpenSSL would ask for one at the terminal
        except OSError as error:
            cert, key = self._files
            raise OSError(f"{cert} and {key} must hold a PEM certificate and its unencrypted key: {error}") from error
        return context
