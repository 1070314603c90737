"""What a resource needs of a cluster, read from the very pods that it would become."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kvpush_common import kinds
from kvpush_common.kinds import Kind, Manifest
from kvpush_connector.contract import Role
from kvpush_operator.api.profiles import Profile
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.rules import OWN_VOLUME_PREFIX
from kvpush_operator.manifests.built_pods import build_pods


@dataclass(frozen=True)
class Reference:
    kind: Kind
    name: str
    key: str | None = None


@dataclass(frozen=True)
class Needs:
    inference: Inference
    namespace: str

    @cached_property
    def _every_pod(self) -> dict[str, Manifest]:
        return {pod.role: pod.template["spec"] for pod in build_pods(self.inference)}

    @cached_property
    def pods(self) -> dict[Role, Manifest]:
        """Each role's pod spec."""
        return {role: self._every_pod[role] for role in Role}

    @cached_property
    def profiles(self) -> dict[Profile, list[Manifest]]:
        """The pod specs for each kind of node."""
        of_role = {role: self.inference.spec.profile_of(role) for role in Role}
        return {each: [self.pods[role] for role in Role if of_role[role] == each] for each in of_role.values()}

    @cached_property
    def references(self) -> list[Reference]:
        found = [reference for pod in self._every_pod.values() for reference in _references(pod)]
        if account := self.inference.spec.engine.service_account_name:
            found.append(Reference(kinds.SERVICE_ACCOUNT, account))
        return list(dict.fromkeys(found))


def _references(pod: Manifest) -> Iterator[Reference]:
    for secret in pod.get("imagePullSecrets", ()):
        yield Reference(kinds.SECRET, secret["name"])
    for variable in (variable for container in pod["containers"] for variable in container.get("env", ())):
        if (secret := variable.get("valueFrom", {}).get("secretKeyRef")) and not secret.get("optional"):
            yield Reference(kinds.SECRET, secret.get("name", ""), secret.get("key"))
    for volume in pod.get("volumes", ()):
        is_ours = volume["name"].startswith(OWN_VOLUME_PREFIX)  # routers start without their keys, but serve nobody
        if (secret := volume.get("secret")) and (is_ours or not secret.get("optional")):
            for item in secret.get("items") or [{}]:
                yield Reference(kinds.SECRET, secret.get("secretName", ""), item.get("key"))
        if claim := volume.get("persistentVolumeClaim"):
            yield Reference(kinds.CLAIM, claim.get("claimName", ""))
