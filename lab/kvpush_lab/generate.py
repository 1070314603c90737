"""Writes the files that come from the typed model, the results and the chart. A test fails when they are stale."""

from pathlib import Path

import yaml

from kvpush_cli.render import PlainDumper
from kvpush_common.kinds import Manifest
from kvpush_lab import paths, results
from kvpush_lab.api_reference import api_reference
from kvpush_lab.fetch.conda import BIN, fetch_kubernetes
from kvpush_lab.processes import run
from kvpush_operator.api.crd import build_crd
from kvpush_operator.api.role_crd import build_role_crd
from kvpush_operator.manifests.installation import DEFAULT_NAMESPACE


def files_from_the_model() -> dict[Path, str]:
    def text(crd: Manifest) -> str:
        dumped = yaml.dump(crd, Dumper=PlainDumper, sort_keys=False, width=120)
        return f"# Generated from operator/kvpush_operator/api by `make generate`.\n{dumped}"

    crds = build_crd(), build_role_crd()
    return {
        **{paths.CHECKOUT / "crds" / f"{crd['metadata']['name']}.yaml": text(crd) for crd in crds},
        paths.CHART / "files" / "crd.yaml": text(crds[0]),  # Helm cannot read outside the chart
        paths.CHART / "files" / "role-crd.yaml": text(crds[1]),
        paths.CHECKOUT / "docs" / "api.md": api_reference(),
        results.PAGE: results.results_page(),
    }


def files_from_the_chart() -> dict[Path, str]:
    fetch_kubernetes()
    flags = [f"--namespace={DEFAULT_NAMESPACE}", "--set=crd.install=false"]
    rendered = run(BIN / "helm", "template", "kvpush", paths.CHART, *flags)
    without_helm = "".join(line for line in rendered.splitlines(keepends=True) if "managed-by: Helm" not in line)
    objects = filter(None, yaml.safe_load_all(without_helm))
    text = "# Generated from charts/kvpush by `make generate`.\n"
    return {
        paths.CHECKOUT / "deploy" / "operator.yaml": text + yaml.dump_all(objects, Dumper=PlainDumper, sort_keys=False)
    }


if __name__ == "__main__":
    for path, text in (files_from_the_model() | files_from_the_chart()).items():
        path.write_text(text)
