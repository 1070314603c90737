"""The two collectives that spread experts over data-parallel ranks, which vLLM has only for GPUs."""

from typing import Any

from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class GlooCommunicator(CpuCommunicator):
    """Ranks have batches of unequal sizes, which Gloo cannot gather or scatter. So both are done as one large sum."""

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        rows = sizes or [len(input_)] * self.world_size
        gathered = input_.new_zeros(sum(rows), *input_.shape[1:])
        gathered[self._own(rows)] = input_
        return self.all_reduce(gathered)

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Any:
        return self.all_reduce(input_.clone())[self._own(sizes or [len(input_) // self.world_size] * self.world_size)]

    def _own(self, rows: list[int]) -> slice:
        start = sum(rows[: self.rank_in_group])
        return slice(start, start + rows[self.rank_in_group])
