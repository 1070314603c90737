"""Adds LoRA adapters to a running vLLM.

vLLM's own routes for this need a flag that is meant for development, and can hold only one version of a name.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from kvpush_connector.vllm_adapter.protocols import Adapter
from kvpush_connector.vllm_adapter.server_protocols import App

RANK_METHOD = "kvpush_add_lora"


def teach_ranks_to_add_adapters() -> None:
    """Gives each rank a way to add an adapter that returns its error.

    vLLM's own way raises. Version 0.34 then leaves the other ranks' replies queued, and takes them for the next step's.
    """
    from vllm.lora.request import LoRARequest
    from vllm.v1.worker.worker_base import WorkerBase

    def add(worker: WorkerBase, name: str, number: int, folder: str) -> str | None:
        try:
            worker.add_lora(LoRARequest(name, number, folder))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    setattr(WorkerBase, RANK_METHOD, add)


class _ByName(dict[str, Adapter]):
    """Stands in for the table in which vLLM looks a request's model up. A request may ask for another version."""

    def __init__(self, static: Mapping[str, Adapter], asked_version: Callable[[], str]) -> None:
        super().__init__(static)
        self.versions: dict[tuple[object, str], Adapter] = {}
        self._asked_version = asked_version

    def __contains__(self, name: object) -> bool:
        return (name, self._asked_version()) in self.versions or super().__contains__(name)

    def __getitem__(self, name: str) -> Adapter:
        return self.versions.get((name, self._asked_version())) or super().__getitem__(name)


class Lora:
    def __init__(self, app: App, asked_version: Callable[[], str]) -> None:
        self._client, self._models = app.state.engine_client, app.state.openai_serving_models
        self._static_names = set(self._models.lora_requests)
        self._models.lora_requests = self._table = _ByName(self._models.lora_requests, asked_version)

    def is_taken(self, name: str) -> bool:
        return name in self._static_names or self._models.is_base_model(name)

    async def load(self, name: str, version: str, folder: Path) -> None:
        """Each version gets an id of its own, so the requests that are running keep theirs."""
        from vllm.lora.request import LoRARequest

        if (name, version) in self._table.versions:
            return
        number = self._models.lora_id_counter.inc(1)
        replies = await self._client.collective_rpc(RANK_METHOD, None, (name, number, str(folder)))
        if errors := list(filter(None, replies)):
            await self._client.remove_lora(number)  # one of the wrong shape fails after it has a slot
            raise ValueError(errors[0])
        self._table.versions[name, version] = LoRARequest(name, number, str(folder))

    def offer(self, name: str, version: str) -> None:
        self._table[name] = self._table.versions[name, version]

    def withdraw(self, name: str) -> None:
        del self._table[name]

    def forget(self, name: str, version: str) -> None:
        """The ranks evict it by themselves, and so never from under a request."""
        del self._table.versions[name, version]
