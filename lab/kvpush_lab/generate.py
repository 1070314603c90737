"""Writes the files that come from the typed model. A test fails when they are stale."""

from pathlib import Path

import yaml

from kvpush_cli.render import PlainDumper
from kvpush_lab import paths
from kvpush_operator.api.crd import build_crd

CRD = paths.CHECKOUT / "crds" / "disaggregatedinferences.kvpush.io.yaml"


def generated_files() -> dict[Path, str]:
    crd = "# Generated from operator/kvpush_operator/api by `make generate`.\n"
    crd += yaml.dump(build_crd(), Dumper=PlainDumper, sort_keys=False, width=120)
    return {CRD: crd, paths.CHART / "files" / "crd.yaml": crd}  # Helm cannot read outside the chart


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
