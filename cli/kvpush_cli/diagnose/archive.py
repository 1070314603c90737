"""Writes the archive."""

import asyncio
import io
import tarfile
import time
from pathlib import Path

import yaml

from kvpush_cli.diagnose.collect import Collection, Collector
from kvpush_cli.diagnose.redaction import Redactor
from kvpush_cli.exits import CommandError, NoSuchResource, explain, fail, warn
from kvpush_common import kinds
from kvpush_common.kube import TRANSIENT_ERRORS, connect


def write_archive(name: str, namespace: str | None, output: Path | None) -> None:
    try:
        found = asyncio.run(_collect(name, namespace))
    except (CommandError, *TRANSIENT_ERRORS) as error:
        fail(explain(error))
    stem = f"kvpush-{name}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    files, output = redacted_files(found), output or Path(f"{stem}.tar.gz")
    try:
        with tarfile.open(output, "x:gz") as archive:
            for file, text in sorted(files.items()):
                entry, data = tarfile.TarInfo(f"{stem}/{file}"), text.encode(errors="replace")
                entry.size, entry.mtime = len(data), time.time()
                archive.addfile(entry, io.BytesIO(data))
    except OSError as error:
        fail(f"cannot write {output}: {error.strerror}")
    if found.missing:
        warn("not everything could be read. missing.yaml in the archive says what, and why")
    print(
        f"Wrote {len(files)} files to {output}. It names your nodes, images and tenants, so look before you share it."
    )


def redacted_files(found: Collection) -> dict[str, str]:
    redactor = Redactor()
    objects = found.objects | ({"missing.yaml": found.missing} if found.missing else {})
    # On one line each, so that a secret that another field repeats is found whole.
    dumped = {
        file: yaml.safe_dump(redactor.manifest(each), sort_keys=False, width=2**30) for file, each in objects.items()
    }
    return {file: redactor.text(text) for file, text in (dumped | found.texts).items()}


async def _collect(name: str, namespace: str | None) -> Collection:
    async with connect() as kube:
        namespace = namespace or kube.namespace
        if (resource := await kube.get(kinds.INFERENCE, namespace, name)) is None:
            raise NoSuchResource(name, namespace)
        return await Collector(kube, resource).collect()
