"""Replays traces against kvpush with objectives, and against its rivals on the same number of engines.

The rivals are each fixed split, which is kvpush with no objectives, and unsplit engines behind vllm-router. Enough
engines of both roles are started for any of them, and those that a system does not use stay idle.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from kvpush_connector.contract import Role
from kvpush_lab.bench.replay import replay, served
from kvpush_lab.bench.systems import start_load_balancer
from kvpush_lab.engines import Model
from kvpush_lab.goodput import Objectives, Summary, summarise
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.load import End, Exchange
from kvpush_lab.serving_model.engine import Hardware
from kvpush_lab.serving_model.fleet import System, expected_share
from kvpush_lab.stack import Server, Stack, process_stack
from kvpush_lab.traces import Trace

POLICIES = ("power_of_two", "cache_aware", "round_robin")  # of vllm-router
HARDWARE = Hardware()
# This model's KV is small, because two cores could not copy an 8B model's for four busy engines.
MODEL = Model.PACED_LONG
ENGINE_FLAGS = [
    "--max-model-len=4096",
    f"--max-num-batched-tokens={HARDWARE.chunk_tokens}",
    f"--max-num-seqs={HARDWARE.max_requests}",
    f"--kv-cache-memory-bytes={2048 * HARDWARE.cache_tokens}",
]


@dataclass(frozen=True)
class Run:
    name: str
    real: Summary
    simulated_met: float | None  # none for a policy of vllm-router, which the simulation does not have
    exchanges: list[Exchange]

    def figures(self) -> dict[str, object]:
        return asdict(self.real) | {"simulated_met": self.simulated_met}


class Contest:
    def __init__(self, stack: Stack, engines: int, objectives: Objectives) -> None:
        self._stack, self.objectives = stack, objectives
        self.ours = System(engines // 2, engines - engines // 2, objectives)
        self.fixed_splits = fixed_splits(engines)

    def split(self, system: System, trace: Trace) -> Run:
        engines, flags = self._engines(system), system.objectives.router_flags if system.objectives else []
        routers = [self._stack.start_router(*flags, engines=engines) for _ in range(system.routers)]
        name = f"{system.prefills}P{system.decodes}D, {'with objectives' if system.objectives else 'fixed'}"
        return self._run(name, trace, routers, expected_share(system, trace, self.objectives))

    def unsplit(self, policy: str, trace: Trace) -> Run:
        balancer = start_load_balancer(self._stack, self._engines(self.ours), policy)
        return self._run(f"unsplit, {policy}", trace, [balancer], None)

    def restarts(self) -> int:
        """Nothing here starts an engine again, so one that would have restarted has ended."""
        return sum(engine.daemon.process.poll() is not None for role in Role for engine in self._stack.engines[role])

    def _engines(self, system: System) -> list[Server]:
        started = self._stack.engines
        return [*started[Role.PREFILL][: system.prefills], *started[Role.DECODE][: system.decodes]]

    def _run(self, name: str, trace: Trace, routers: list[Server], simulated: float | None) -> Run:
        with step(f"Replay {len(trace)} requests against {name}"):
            exchanges = replay(trace, [router.url for router in routers])
        for router in routers:
            router.daemon.kill()
        run = Run(name, summarise(list(map(served, exchanges)), trace[-1].at, self.objectives), simulated, exchanges)
        console.print(f"  {run.figures()}", markup=False, soft_wrap=True)
        return run


def fixed_splits(engines: int) -> list[System]:
    return [System(prefills, engines - prefills) for prefills in range(1, engines)]


@contextmanager
def contest(engines: int, objectives: Objectives) -> Iterator[Contest]:
    with process_stack() as stack:
        with step("Start the engines"):
            for role in [*Role] * (engines - 1):
                stack.start_engine(role, MODEL, flags=ENGINE_FLAGS)
            stack.wait_for_engines()
        yield Contest(stack, engines, objectives)


def best(runs: list[Run]) -> Run:
    return max(runs, key=lambda run: run.real.met)


def count_differences(run: Run, reference: Run) -> int:
    """Counts the whole answers that differ from those of another run on the same trace."""
    both = zip(run.exchanges, reference.exchanges, strict=True)
    return sum(a.end is b.end is End.COMPLETE and a.answer.text != b.answer.text for a, b in both)
