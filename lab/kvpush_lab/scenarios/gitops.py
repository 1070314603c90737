"""Lets the real Argo CD run kvpush from Git, with the files in examples/argocd. Only commits change anything."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

import yaml

from kvpush_common import labels
from kvpush_connector.contract import Role
from kvpush_lab import argo_cd, client, deploy, paths
from kvpush_lab.argo_cd import Repository
from kvpush_lab.cluster import images
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.cluster.lifecycle import Cluster
from kvpush_lab.engines import Model
from kvpush_lab.errors import LabError
from kvpush_lab.fetch.conda import fetch_argo_cd
from kvpush_lab.processes import Daemon, wait_until
from kvpush_lab.progress import step
from kvpush_lab.scenarios.chaos_load import ChaosLoad
from kvpush_lab.scenarios.load import background_load
from kvpush_lab.scenarios.stage import count_failures
from kvpush_lab.scenarios.verdict import Verdict

NAME = "qwen"
EXAMPLES = paths.CHECKOUT / "examples" / "argocd"
WATCHED_SECONDS = 3 * argo_cd.RESYNC_SECONDS  # after each step, so that Argo CD compares everything several times
ZEROES = ("out_of_sync_after_settling", "unasked_restarts", "failed_requests", "left_after_prune")


class Story:
    def __init__(self, kubectl: Kubectl, repository: Repository, daemons: list[Daemon]) -> None:
        self._argo, self._models = kubectl.within(argo_cd.NAMESPACE), kubectl.within("models")
        self._repository, self._daemons = repository, daemons
        self._file = repository.folder / "models" / f"{NAME}.yaml"
        self.figures: dict[str, Any] = dict.fromkeys(ZEROES, 0) | {"health_seen": []}

    def tell(self) -> None:
        with self._step("Sync the chart and a model"):
            self._set_up()
        url = deploy.service_url(self._models, NAME)
        with background_load(url, ChaosLoad().next_streamed_chat, clients=2) as exchanges:
            with self._step("Commit an edit to decode", restarts=Role.DECODE):
                self._commit_model("Edit decode", decode={"args": ["--max-num-seqs=32"]})
            with self._step("Revert it", restarts=Role.DECODE):
                self._repository.git("revert", "--no-edit", "HEAD")
            with self._step("Commit a change to the chart, which restarts the operator"):
                values = self._repository.folder / "charts" / "kvpush" / "values.yaml"
                values.write_text(yaml.safe_dump(yaml.safe_load(values.read_text()) | {"podLabels": {"team": "ml"}}))
                self._repository.commit("Label the operator")
        self.figures |= {"requests": len(exchanges), "failed_requests": count_failures(exchanges)}
        with self._step("Suspend the model", "Suspended", restarts=tuple(Role)):
            self._commit_model("Suspend", suspend=True)
        self._check_that_it_says_it_is_suspended(url)
        with self._step("Prune it"):
            self._file.unlink()
            self._repository.commit("Remove the model")
        kinds = "di,statefulsets,deployments,services,configmaps,pdb,networkpolicies,roles,pods"
        self.figures["left_after_prune"] = len(self._models.items("di") + self._models.items(kinds, labels.INSTANCE))

    def _set_up(self) -> None:
        """Follows docs/gitops.md. Both Applications are applied at once, so the model comes before its CRD."""
        shutil.copytree(paths.CHART, self._repository.folder / "charts" / "kvpush")
        self._file.parent.mkdir()
        (self._file.parent / "README").write_text("One file for each model.\n")  # Git keeps no empty folder
        self._commit_model("Add kvpush and a model")
        self._models("create", "namespace", "models")
        deploy.add_models_claim(self._models)
        self._argo("patch", "configmap", "argocd-cm", "--patch-file", EXAMPLES / "health-check.yaml")
        operator, models = (yaml.safe_load((EXAMPLES / name).read_text()) for name in ("operator.yaml", "models.yaml"))
        for application in (operator, models):
            application["spec"]["source"]["repoURL"] = self._repository.url
        operator["spec"]["source"]["helm"]["valuesObject"]["image"] = {
            "repository": images.KVPUSH_REPOSITORY,
            "tag": images.KVPUSH_TAG,
        }
        self._argo.apply(models, operator)

    def _commit_model(self, message: str, **spec: Any) -> None:
        self._file.write_text(yaml.safe_dump(deploy.lab_resource(NAME, Model.PACED, (), **spec)))
        self._repository.commit(message)

    @contextmanager
    def _step(self, title: str, health: str = "Healthy", restarts: Role | tuple[Role, ...] = ()) -> Iterator[None]:
        """Runs the block, waits for Argo CD to settle on its commit, and then watches for drift and restarts."""
        asked = {restarts} if isinstance(restarts, Role) else set(restarts)
        with step(title):
            before = {role: deploy.engine_containers(self._models, NAME, role) for role in Role}
            yield
            wait_until(lambda: self._has_settled(health), f"Argo CD to show {health}", 500, self._daemons, interval=1)
            settled = {role: deploy.engine_containers(self._models, NAME, role) for role in Role}
            if any(before[role] & settled[role] for role in asked):
                raise LabError(f"Argo CD shows {health}, but the old engines are still there")
            self._count_drift()
            for role in Role:
                kept = settled[role] | (set() if role in asked else before[role])
                self.figures["unasked_restarts"] += len(kept - deploy.engine_containers(self._models, NAME, role))

    def _has_settled(self, health: str) -> bool:
        statuses, head = self._statuses(), self._repository.git("rev-parse", "HEAD")
        seen = {name: status.get("health", {}).get("status") for name, status in statuses.items()}
        if seen["models"] and [seen["models"]] != self.figures["health_seen"][-1:]:
            self.figures["health_seen"].append(seen["models"])
        is_synced = all(
            (status.get("sync", {}).get("revision"), status.get("sync", {}).get("status")) == (head, "Synced")
            and status.get("operationState", {}).get("phase") == "Succeeded"
            for status in statuses.values()
        )
        return is_synced and seen == {"kvpush": "Healthy", "models": health}

    def _count_drift(self) -> None:
        """Counts each object that is out of sync, and each sync that Argo CD starts to heal one."""
        drifted, syncs, ends_at = set(), set(), time.monotonic() + WATCHED_SECONDS
        while time.monotonic() < ends_at:
            for name, status in self._statuses().items():
                drifted |= {
                    (each["kind"], each["name"])
                    for each in status.get("resources", ())
                    if each.get("status") != "Synced"
                }
                syncs.add((name, status["operationState"]["startedAt"]))
            time.sleep(1)
        self.figures["out_of_sync_after_settling"] += len(drifted) + len(syncs) - len({name for name, _ in syncs})

    def _statuses(self) -> dict[str, Any]:
        return {each["metadata"]["name"]: each.get("status", {}) for each in self._argo.items("applications")}

    def _check_that_it_says_it_is_suspended(self, url: str) -> None:
        try:
            answer = str(client.request_json(f"{url}/v1/completions", {"prompt": "Hello"}))
        except HTTPError as error:
            answer = error.read().decode()
        if "suspended" not in answer:
            raise LabError(f"a suspended model answered: {answer}")


def gitops() -> Verdict:
    programs = fetch_argo_cd()
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster().running() as cluster,  # of its own, since Argo CD is to install the chart
        argo_cd.git_repository(Path(folder)) as repository,
        argo_cd.argo_cd(cluster.kubectl, programs, Path(folder)) as daemons,
    ):
        story = Story(cluster.kubectl, repository, daemons)
        story.tell()
    return Verdict(story.figures, dict.fromkeys(ZEROES, ("==", 0)))
