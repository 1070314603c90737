"""etcd, the API server, the controller manager and the scheduler. They need no root."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trustme

from kvpush_lab.cluster import layout
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.fetch.conda import BIN
from kvpush_lab.processes import Daemon, free_port, wait_until
from kvpush_operator.manifests.installation import DEFAULT_NAMESPACE

KUBECONFIG = "kubeconfig"
CA_FILE = "ca.pem"
AUDIT_LOG = "operator-writes.jsonl"
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "resources": [{"group": "coordination.k8s.io"}]},
        {
            "level": "Metadata",
            "userGroups": [f"system:serviceaccounts:{DEFAULT_NAMESPACE}"],
            "verbs": ["create", "update", "patch", "delete"],
        },
    ],
}


@contextmanager
def control_plane(folder: Path, address: str = "127.0.0.1", with_controllers: bool = True) -> Iterator[Kubectl]:
    folder.mkdir(parents=True, exist_ok=True)
    port, etcd, etcd_peer = free_port(), f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    ca, server, admin, signing_key = (folder / name for name in (CA_FILE, "server.pem", "admin.pem", "tokens.pem"))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca)
    names = (address, layout.API_SERVICE_ADDRESS, "kubernetes.default.svc")
    authority.issue_cert(*names).private_key_and_cert_chain_pem.write_to_path(server)
    admin_identity = authority.issue_cert("admin", common_name="admin", organization_name="system:masters")
    admin_identity.private_key_and_cert_chain_pem.write_to_path(admin)
    authority.issue_cert("tokens").private_key_pem.write_to_path(signing_key)
    user = {"client-certificate": str(admin), "client-key": str(admin)}
    kubectl = Kubectl(write_kubeconfig(folder / KUBECONFIG, f"https://{address}:{port}", ca, user))

    (folder / "audit-policy.json").write_text(json.dumps(AUDIT_POLICY))

    with ExitStack() as running:
        daemons: list[Daemon] = []

        def start(program: str, flags: dict[str, object]) -> None:
            command = [str(BIN / program), *(f"--{name}={value}" for name, value in flags.items())]
            daemons.append(Daemon(command, folder / f"{program}.log", env={}))
            running.callback(daemons[-1].kill)

        start(
            "etcd",
            {
                "data-dir": folder / "etcd",
                "listen-client-urls": etcd,
                "advertise-client-urls": etcd,
                "listen-peer-urls": etcd_peer,
                "unsafe-no-fsync": "true",
            },
        )
        start(
            "kube-apiserver",
            {
                "etcd-servers": etcd,
                "bind-address": address,
                "advertise-address": address,
                "secure-port": port,
                "endpoint-reconciler-type": "none" if address == "127.0.0.1" else "lease",  # endpoints refuse loopback
                "tls-cert-file": server,
                "tls-private-key-file": server,
                "client-ca-file": ca,
                "audit-policy-file": folder / "audit-policy.json",
                "audit-log-path": folder / AUDIT_LOG,
                "allow-privileged": "true",  # as on EKS
                "authorization-mode": "RBAC",
                "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
                "service-account-key-file": signing_key,
                "service-account-signing-key-file": signing_key,
                "service-account-issuer": "https://kubernetes.default.svc",
                "service-cluster-ip-range": layout.SERVICE_NETWORK,
                "kubelet-client-certificate": admin,
                "kubelet-client-key": admin,
                "kubelet-preferred-address-types": "InternalIP",
                "watch-cache": "false",  # etcd 3.4 cannot keep it fresh, and watches would fail at random
            },
        )
        wait_until(lambda: kubectl.succeeds("get", "--raw", "/readyz"), "the API server", needs=daemons, interval=0.3)
        if not with_controllers:
            yield kubectl
            return
        client = {"kubeconfig": kubectl.kubeconfig, "secure-port": 0, "leader-elect": "false"}
        client |= {"kube-api-qps": 200, "kube-api-burst": 400}
        tokens = {"service-account-private-key-file": signing_key, "root-ca-file": ca}
        # On loopback there is no kubelet, and hand-made Nodes would be declared dead for sending no heartbeat.
        controllers = "*,-node-lifecycle-controller" if address == "127.0.0.1" else "*"
        own = {"flex-volume-plugin-dir": folder / "flex", "controllers": controllers}
        start("kube-controller-manager", client | tokens | own)
        start("kube-scheduler", client)
        wait_until(lambda: kubectl.get("serviceaccount", "default"), "the controller manager", needs=daemons)
        yield kubectl


def write_kubeconfig(path: Path, server: str, ca: Path, user: dict[str, str]) -> Path:
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": str(ca)}}],
        "users": [{"name": "lab", "user": user}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    }
    path.touch(mode=0o600)
    path.write_text(json.dumps(config))
    return path
