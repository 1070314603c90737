"""How one engine's ranks are laid out over endpoints and pods. The operator and the launcher both work from this.

An engine has `data` endpoints, each of `tensor * pipeline` ranks. Either a pod holds one or more whole endpoints, or an
endpoint spans several whole pods. All of an engine's pods are alike, because one StatefulSet makes them. A pod's
*place* is its number within its engine, from 0.
"""

from typing import Annotated

import msgspec

from kvpush_connector.contract import EndpointName

Count = Annotated[int, msgspec.Meta(ge=1, le=1024)]


class Shape(msgspec.Struct, frozen=True):
    tensor: Count = 1
    pipeline: Count = 1
    data: Count = 1
    pods: Count = 1

    @staticmethod
    def on_nodes(tensor: int, pipeline: int, data: int, gpus_per_node: int) -> "Shape":
        """Uses as few nodes as hold the engine. The result may not be `is_even`."""
        ranks = tensor * pipeline
        pods = -(-data // (gpus_per_node // ranks)) if ranks <= gpus_per_node else data * -(-ranks // gpus_per_node)
        return Shape(tensor, pipeline, data, pods)

    @property
    def is_even(self) -> bool:
        """Whether every pod gets the same share."""
        return self.data % self.pods == 0 if self.pods <= self.data else self.endpoint_ranks % self.endpoint_pods == 0

    @property
    def is_group(self) -> bool:
        """Whether it takes more than one `vllm serve`. See the package `group`."""
        return self.data > 1 or self.pods > 1

    @property
    def endpoint_ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def endpoint_pods(self) -> int:
        return max(1, self.pods // self.data)

    @property
    def pod_ranks(self) -> int:
        return self.endpoint_ranks * self.data // self.pods

    @property
    def pod_endpoints(self) -> int:
        """How many endpoints a pod has ranks of."""
        return max(1, self.data // self.pods)

    def data_ranks_in(self, place: int) -> range:
        """The data-parallel ranks, which number the endpoints, that a pod has a part in."""
        first = place // self.endpoint_pods * self.pod_endpoints
        return range(first, first + self.pod_endpoints)

    def is_headless(self, place: int) -> bool:
        """Whether a pod only lends ranks to an endpoint that an earlier pod serves."""
        return place % self.endpoint_pods > 0

    def endpoint_name(self, pod: str, data_rank: int) -> EndpointName:
        return EndpointName(f"{pod}-dp{data_rank}" if self.data > 1 else pod)

    def pods_of_engine(self, pod: str) -> list[str]:
        """Names all pods of the engine that this one is in."""
        stem, _, first = self.locate(pod)[0].rpartition("-")
        return [f"{stem}-{int(first) + place}" for place in range(self.pods)]

    def locate(self, pod: str) -> tuple[str, int]:
        """Returns the name of a pod's engine, which is that of its first pod, and the pod's place in it."""
        stem, _, ordinal = pod.rpartition("-")
        if self.pods == 1 or not ordinal.isdecimal():
            return pod, 0
        place = int(ordinal) % self.pods
        return f"{stem}-{int(ordinal) - place}", place

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def from_json(text: str) -> "Shape":
        """Raises ValueError for a shape that is malformed or uneven."""
        shape = msgspec.json.decode(text, type=Shape)
        if not shape.is_even or max(shape.pods, shape.data) % min(shape.pods, shape.data):
            raise ValueError(f"{text} does not divide evenly among its pods")
        return shape
