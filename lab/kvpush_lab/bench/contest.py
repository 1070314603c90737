"""Replays traces against kvpush with objectives, and against its rivals on the same number of engines.

The rivals are each fixed split, which is kvpush with fixed roles, and unsplit engines behind vllm-router. Enough
engines of both roles are started for any of them, and those that a system does not use stay idle.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from statistics import fmean

from kvpush_capacity.balancer import Policy
from kvpush_capacity.goodput import Objectives
from kvpush_capacity.hardware import Hardware
from kvpush_capacity.simulator.fleet import System, Unsplit, simulate
from kvpush_capacity.traces.requests import Trace
from kvpush_connector.contract import Role
from kvpush_lab.bench.replay import replay, served
from kvpush_lab.bench.systems import start_load_balancer
from kvpush_lab.client import Scrape
from kvpush_lab.engines import Model
from kvpush_lab.goodput import Summary, summarise
from kvpush_lab.hardware.paced_model import ProfiledModel
from kvpush_lab.hardware.profiles import PACED
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.load import End, Exchange
from kvpush_lab.stack import Server, Stack, process_stack
from kvpush_router.settings import Roles

SEEDS = range(1, 6)
# This model's KV is small, because two cores could not copy an 8B model's for four busy engines.
MODEL = Model.PACED_LONG
ENGINE_FLAGS = [
    f"--max-model-len={PACED.most_tokens}",
    f"--max-num-batched-tokens={PACED.chunk_tokens}",
    f"--max-num-seqs={PACED.max_requests}",
    f"--kv-cache-memory-bytes={2048 * PACED.cache_tokens}",
]


@dataclass(frozen=True)
class Run:
    system: System | Unsplit
    real: Summary
    simulated_met: float
    computed_tokens: int  # of prompts, by the engines' own count
    exchanges: list[Exchange]

    @property
    def name(self) -> str:
        return str(self.system)

    def figures(self) -> dict[str, object]:
        return asdict(self.real) | {"simulated_met": self.simulated_met, "computed_tokens": self.computed_tokens}


class Contest:
    def __init__(self, stack: Stack, engines: int, objectives: Objectives, hardware: Hardware) -> None:
        self._stack, self._hardware, self.objectives = stack, hardware, objectives
        self.ours = System(engines // 2, engines - engines // 2, objectives)
        self.fixed_splits = fixed_splits(engines)

    def split(self, system: System, trace: Trace) -> Run:
        engines, flags = self._engines(system), system.objectives.router_flags if system.objectives else []
        routers = [
            self._stack.start_router(*flags, f"--roles={system.roles}", engines=engines) for _ in range(system.routers)
        ]
        return self._run(system, trace, routers)

    def unsplit(self, policy: Policy, trace: Trace) -> Run:
        engines = self._engines(self.ours)
        return self._run(Unsplit(len(engines), policy), trace, [start_load_balancer(self._stack, engines, policy)])

    def _engines(self, system: System) -> list[Server]:
        started = self._stack.engines
        return [*started[Role.PREFILL][: system.prefills], *started[Role.DECODE][: system.decodes]]

    def _computed_tokens(self) -> int:
        scrapes = (Scrape(engine.url) for role in Role for engine in self._stack.engines[role])
        return round(sum(each.total("vllm:prompt_tokens_by_source_total", source="local_compute") for each in scrapes))

    def _run(self, system: System | Unsplit, trace: Trace, routers: list[Server]) -> Run:
        computed_before = self._computed_tokens()
        with step(f"Replay {len(trace)} requests against {system}"):
            exchanges = replay(trace, [router.url for router in routers])
        for router in routers:
            router.daemon.kill()
        real = summarise(list(map(served, exchanges)), trace[-1].at, self.objectives)
        simulated = expected_share(system, trace, self.objectives, self._hardware)
        run = Run(system, real, simulated, self._computed_tokens() - computed_before, exchanges)
        console.print(f"  {run.figures()}", markup=False, soft_wrap=True)
        return run


def expected_share(system: System | Unsplit, trace: Trace, objectives: Objectives, hardware: Hardware = PACED) -> float:
    """The mean share of requests that meet the objectives. Near its limit, a fleet's result varies much by chance."""
    runs = (simulate(system, trace, hardware, seed) for seed in SEEDS)
    return round(fmean(objectives.are_met(each) for run in runs for each in run.served), 3)


def fixed_splits(engines: int) -> list[System]:
    return [System(prefills, engines - prefills, roles=Roles.FIXED) for prefills in range(1, engines)]


@contextmanager
def contest(engines: int, objectives: Objectives, hardware: Hardware = PACED) -> Iterator[Contest]:
    with engines_for_a_contest(engines - 1, hardware) as stack:
        yield Contest(stack, engines, objectives, hardware)


@contextmanager
def engines_for_a_contest(in_each_role: int, hardware: Hardware) -> Iterator[Stack]:
    model, flags = (MODEL, ENGINE_FLAGS) if hardware is PACED else (ProfiledModel(hardware), [])
    with process_stack() as stack:
        with step("Start the engines"):
            for role in [*Role] * in_each_role:
                stack.start_engine(role, model, flags=flags)
            stack.wait_for_engines()
        yield stack


def count_differences(run: Run, reference: Run) -> int:
    """Counts the whole answers that differ from those of another run on the same trace."""
    both = zip(run.exchanges, reference.exchanges, strict=True)
    return sum(a.end is b.end is End.COMPLETE and a.answer.text != b.answer.text for a, b in both)
