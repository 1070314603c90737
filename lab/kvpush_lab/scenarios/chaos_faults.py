"""The faults of the chaos scenario, singly and in pairs."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import StrEnum

from kvpush_connector.contract import Role
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.processes import workers_among
from kvpush_lab.scenarios.faults import Pod


class Fault(StrEnum):
    FREEZE = "freeze"
    HANG_WORKER = "hang the worker of"
    CUT_OFF = "cut off"
    CUT_LINK = "cut one link of"
    KILL = "kill"
    RESTART = "delete"
    TERMINATE = "send SIGTERM to"

    @property
    def is_silent(self) -> bool:
        """Whether nothing tells the router of it. Such a fault lasts a while, and is then undone."""
        return self in (Fault.FREEZE, Fault.HANG_WORKER, Fault.CUT_OFF, Fault.CUT_LINK)


@dataclass(frozen=True)
class Blow:
    fault: Fault
    role: Role
    engine: int  # of that role


def blows() -> list[list[Blow]]:
    """Lists what happens at each turn. The first blow of a pair falls on an engine in the middle of a stream."""
    single = [[Blow(fault, role, turn % 2)] for turn, fault in enumerate(Fault) for role in Role]
    return [
        *single,
        [Blow(Fault.KILL, Role.DECODE, 0), Blow(Fault.KILL, Role.PREFILL, 0)],
        [Blow(Fault.KILL, Role.DECODE, 1), Blow(Fault.HANG_WORKER, Role.PREFILL, 1)],  # which its resumes then ask
        [Blow(Fault.HANG_WORKER, Role.DECODE, 0), Blow(Fault.TERMINATE, Role.DECODE, 1)],  # leaving only prefill
    ]


@contextmanager
def struck(kubectl: Kubectl, targets: list[tuple[Fault, Pod]], link_to: Pod) -> Iterator[None]:
    with ExitStack() as lasting:
        for fault, pod in targets:
            match fault:
                case Fault.FREEZE | Fault.HANG_WORKER:
                    only = workers_among(pod.processes()) if fault is Fault.HANG_WORKER else None
                    lasting.enter_context(pod.frozen(only))
                case Fault.CUT_OFF | Fault.CUT_LINK:
                    lasting.enter_context(pod.cut_off(link_to if fault is Fault.CUT_LINK else None))
                case Fault.KILL:
                    pod.signal(signal.SIGKILL)
                case Fault.TERMINATE:  # to the process, so that the pod stays ready and only the engine can tell
                    pod.signal(signal.SIGTERM, [pod.server()])
                case Fault.RESTART:
                    kubectl("delete", "pod", pod.name, "--grace-period=1", "--wait=false")
        yield
