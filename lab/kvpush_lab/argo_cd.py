"""The real Argo CD, as plain processes beside the lab's cluster, and a Git server on loopback for it to read."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kvpush_common.kinds import Manifest
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.processes import Daemon, Word, free_port, run, wait_until

NAMESPACE = "argocd"
RESYNC_SECONDS = 5
HOST = "127.0.0.1"


@dataclass(frozen=True)
class Repository:
    folder: Path
    url: str

    def git(self, *arguments: Word) -> str:
        author = ["-c", "user.name=kvpush-lab", "-c", "user.email=lab@localhost"]
        return run("git", *author, *arguments, cwd=self.folder, env={"PATH": os.environ["PATH"]}).strip()

    def commit(self, message: str) -> None:
        self.git("add", "--all")
        self.git("commit", "--message", message)


@contextmanager
def git_repository(folder: Path) -> Iterator[Repository]:
    port = free_port()
    repository = Repository(folder / "platform", f"git://{HOST}:{port}/platform")
    repository.folder.mkdir()
    repository.git("init", "--initial-branch=main")
    flags = [f"--listen={HOST}", f"--port={port}", f"--base-path={folder}", "--export-all"]
    daemon = Daemon(["git", "daemon", *flags], folder / "git.log")
    try:
        wait_until(partial(_accepts, port), "the Git server", needs=[daemon])
        yield repository
    finally:
        daemon.kill()


@contextmanager
def argo_cd(kubectl: Kubectl, programs: Path, folder: Path) -> Iterator[list[Daemon]]:
    """Runs Argo CD's controller and repository server, which is all that its "core" install needs to sync."""
    _install(kubectl.within(NAMESPACE))
    private = ("TLS_DATA_PATH", "SSH_DATA_PATH", "GNUPGHOME", "PLUGINSOCKFILEPATH")
    env = kubectl.environment() | {f"ARGOCD_{name}": str(folder) for name in private}
    env |= {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(folder), "TMPDIR": str(folder)}
    env |= {"ARGOCD_FAKE_IN_CLUSTER": "true", "ARGOCD_GPG_ENABLED": "false"}
    redis, repositories = free_port(), free_port()
    daemons: list[Daemon] = []
    with ExitStack() as running:

        def start(name: str, command: list[Word], port: int) -> None:
            daemons.append(Daemon(command, folder / f"{name}.log", env | {"ARGOCD_BINARY_NAME": name}))
            running.callback(daemons[-1].kill)
            wait_until(partial(_accepts, port), name, needs=daemons)

        start("redis", [programs / "redis-server", "--bind", HOST, "--port", str(redis), "--save", ""], redis)
        argocd: list[Word] = [programs / "argocd", f"--redis={HOST}:{redis}"]
        listen = [f"--address={HOST}", f"--port={repositories}", f"--metrics-address={HOST}"]
        start("argocd-repo-server", [*argocd, *listen, "--revision-cache-expiration=2s"], repositories)
        flags = [
            f"--repo-server={HOST}:{repositories}",
            f"--namespace={NAMESPACE}",
            f"--metrics-port={(port := free_port())}",
        ]
        often = [f"--app-resync={RESYNC_SECONDS}", "--app-resync-jitter=0"]
        start("argocd-application-controller", [*argocd, *flags, *often], port)
        yield daemons


def _install(kubectl: Kubectl) -> None:
    """Makes the objects that Argo CD's own manifests would. Its two CRDs are given no schema."""
    kubectl("create", "namespace", NAMESPACE)
    kubectl.apply(_crd("Application"), _crd("AppProject"))
    kubectl("wait", "--for=condition=Established", "crd", "--all")
    kubectl("create", "configmap", "argocd-cm")
    kubectl("create", "secret", "generic", "argocd-secret", "--from-literal=server.secretkey=lab")
    kubectl("label", "configmap/argocd-cm", "secret/argocd-secret", "app.kubernetes.io/part-of=argocd")
    anything = {
        "sourceRepos": ["*"],
        "destinations": [{"server": "*", "namespace": "*"}],
        "clusterResourceWhitelist": [{"group": "*", "kind": "*"}],
    }
    kubectl.apply(
        {"apiVersion": "argoproj.io/v1alpha1", "kind": "AppProject", "metadata": {"name": "default"}, "spec": anything}
    )


def _crd(kind: str) -> Manifest:
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.argoproj.io"},
        "spec": {
            "group": "argoproj.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version],
        },
    }


def _accepts(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex((HOST, port)) == 0
