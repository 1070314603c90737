"""The operator as a plain process, under the chart's ServiceAccount, for a control plane that has no nodes."""

import json
import os
from pathlib import Path

from kvpush_lab.client import Scrape, try_json
from kvpush_lab.cluster.control_plane import AUDIT_LOG, CA_FILE, write_kubeconfig
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.processes import Daemon, free_port
from kvpush_lab.stack import KVPUSH
from kvpush_operator.manifests.installation import DEFAULT_NAMESPACE


class OperatorProcess:
    def __init__(self, admin: Kubectl, identity: str = "operator", home: str = DEFAULT_NAMESPACE) -> None:
        self._admin, self.identity = admin.within(home), identity
        self._folder = admin.kubeconfig.parent
        self.ca_file = self._folder / CA_FILE
        self.api_server: str = json.loads(admin.kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
        self.variables = {"KVPUSH_IMAGE": "kvpush:test"}  # added to its environment at each start
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def log_in(self, server: str | None = None, *token_flags: str) -> Path:
        """Writes its kubeconfig, with a new token."""
        token = self._admin("create", "token", "kvpush-operator", *token_flags).strip()
        return write_kubeconfig(self._folder / self.identity, server or self.api_server, self.ca_file, {"token": token})

    def start(self, *flags: str, kubeconfig: Path | None = None) -> "OperatorProcess":
        env = os.environ | {"KUBECONFIG": str(kubeconfig or self.log_in())} | self.variables
        own = [f"--identity={self.identity}", f"--own-namespace={self._admin.namespace}", f"--port={self._port}"]
        self.daemon = Daemon([KVPUSH, "operator", *own, *flags], self._folder / f"{self.identity}.log", env)
        return self

    def restart(self, *flags: str, kubeconfig: Path | None = None) -> None:
        self.daemon.kill()
        self.start(*flags, kubeconfig=kubeconfig)

    def leads(self) -> bool:
        return bool(try_json(f"{self.url}/health") and Scrape(self.url).total("kvpush_operator_leader"))

    def count_reconciles(self) -> float:
        return Scrape(self.url).total("kvpush_operator_reconciles_total") if self.leads() else 0

    def count_writes(self) -> int:
        """Counts the writes that operators have sent, the Lease's aside, in the API server's audit log."""
        return (self._folder / AUDIT_LOG).read_bytes().count(b"\n")
