"""Tenants share four engines through two routers, while one of them offers ten times what the engines can serve.

It runs on chat, where decode's cache is what runs out, and on code, where prefill's time is. Each figure is the worse
of the two. The same flood through routers with no tenants is the control. Then the greedy tenant sends a few requests
that each want a whole engine. Last, a flood's clients leave if they are not answered soon.
"""

import asyncio
import statistics
from collections.abc import Mapping

from kvpush_capacity.goodput import Objectives
from kvpush_capacity.traces.requests import Trace, TracedRequest
from kvpush_capacity.traces.synthetic import Workload, synthetic_trace
from kvpush_connector.contract import Role
from kvpush_lab.bench.contest import ENGINE_FLAGS, MODEL
from kvpush_lab.errors import LabError
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.load import End
from kvpush_lab.scenarios.stage import count_failures
from kvpush_lab.scenarios.tenant_load import Conduct, TenantKeys, TenantLoad
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.stack import Stack, process_stack
from kvpush_lab.traces.cuts import fitted

QUIET, GREEDY, HEAVY = "quiet", "greedy", "heavy"
HEAVY_WEIGHT = 3
FLOOD, QUIET_SHARE = 10, 0.1  # of the capacity
PROBING_RATE, PROBING_SECONDS = 25, 25  # more than the engines can serve, to find their capacity
WARM_SECONDS = 10  # which no throughput counts
QUIET_PATIENCE_SECONDS = 10  # after a run's end. A request that has no token by then counts with its time so far
MOST_TOKENS = 31_000  # of a request, which is nearly a whole cache
# Every other one is too long, and ends as 400.
HUGE_PROMPTS = [TracedRequest(at, 29_000, 4000 if at % 2 else 100) for at in range(120)]
MANY_SEQUENCES, SEQUENCES = [TracedRequest(0, 100, 2000)] * 8, 64
LEAVING_SECONDS = 20
INVARIANTS = {
    "share_error": ("<=", 0.1),
    "failed_during_key_rotation": ("==", 0),
    "key_rotations": (">=", 4),
    "quiet_p90_vs_alone_with_no_tenants": (">=", 5),  # or the flood was none
}
TARGETS = {
    "quiet_tenant_p90_ttft_vs_alone": ("<=", 2),
    "beside_huge_prompts": ("<=", 2),
    "beside_many_sequences": ("<=", 2),
    "throughput_vs_no_tenants": (">=", 0.95),
    "answers_vs_capacity_while_clients_leave": (">=", 0.8),
}


class Story:
    def __init__(self, stack: Stack, seconds: float, router_flags: list[str]) -> None:
        self._stack, self._seconds, self._router_flags = stack, seconds, router_flags
        self.keys = TenantKeys(stack.folder / "tenant-keys", (QUIET, GREEDY, HEAVY))

    def flood(self, workload: Workload) -> dict[str, float]:
        sample = self._trace(workload, PROBING_RATE, seed=1)
        probe = self._run(f"Find the capacity for {workload}", {GREEDY: sample}, False, PROBING_SECONDS)
        request_tokens = statistics.mean(each.prompt_tokens + each.answer_tokens for each in sample)
        capacity = probe.tokens_per_second(WARM_SECONDS, PROBING_SECONDS) / request_tokens
        quiet = {QUIET: self._trace(workload, QUIET_SHARE * capacity, seed=2)}
        both = quiet | {GREEDY: self._trace(workload, FLOOD * capacity, seed=3)}
        alone = _first_tokens(self._run("The quiet tenant alone", quiet, True))
        control = self._run("The flood, with no tenants", both, False)
        shared = self._run("The flood, with tenants whose keys rotate", both, True, rotates_keys=True)
        throughputs = [each.tokens_per_second(WARM_SECONDS, self._seconds) for each in (shared, control)]
        # The greedy tenant's requests may be shed or given up, and must fail in no other way.
        ended = [each for each in shared.exchanges[GREEDY] if each.ended and each.status != 429]
        figures = {
            "capacity": capacity,
            "quiet_requests": len(alone),
            "quiet_p90_alone": _p90(alone),
            "p90_vs_alone": _p90(_first_tokens(shared)) / _p90(alone),
            "median_vs_alone": statistics.median(_first_tokens(shared)) / statistics.median(alone),
            "p90_vs_alone_with_no_tenants": _p90(_first_tokens(control)) / _p90(alone),
            "throughput_vs_no_tenants": throughputs[0] / throughputs[1],
            "failed": count_failures([*shared.exchanges[QUIET], *ended]),
        }
        console.print(figures := {name: round(value, 3) for name, value in figures.items()})
        return figures

    def beside_costly_requests(self, capacity: float, p90_alone: float) -> dict[str, float]:
        """Returns the quiet tenant's p90 against its own alone, on chat."""
        quiet, ratios = self._trace(Workload.CHAT, QUIET_SHARE * capacity, seed=2), {}
        for name, trace, sequences in (
            ("huge prompts", HUGE_PROMPTS, 1),
            ("many sequences", MANY_SEQUENCES, SEQUENCES),
        ):
            conduct = Conduct({GREEDY: sequences}, awaits_streams=False)
            load = self._run(f"The quiet tenant, beside {name}", {QUIET: quiet, GREEDY: trace}, True, conduct=conduct)
            if not any(each.first_token for each in load.exchanges[GREEDY]):
                raise LabError(f"none of the requests with {name} was served")
            ratios[f"beside_{name.replace(' ', '_')}"] = round(_p90(_first_tokens(load)) / p90_alone, 3)
            console.print(ratios)
        return ratios

    def answers_while_clients_leave(self, capacity: float) -> float:
        """Returns the whole answers' share of the capacity, on code, once the first clients have left."""
        trace = self._trace(Workload.CODE, FLOOD * capacity, seed=5)
        conduct = Conduct(leave_after_seconds=LEAVING_SECONDS)
        load = self._run(
            f"A flood whose clients leave after {LEAVING_SECONDS} s", {GREEDY: trace}, False, conduct=conduct
        )
        start, end = load.began + LEAVING_SECONDS, load.began + self._seconds
        whole = [
            each.answer for each in load.exchanges[GREEDY] if each.end is End.COMPLETE and start < each.ended < end
        ]
        requests = sum(each.prompt_tokens + each.output_tokens for each in whole) / statistics.mean(
            e.tokens for e in trace
        )
        return round(requests / (end - start) / capacity, 3)

    def heavy_share(self, capacities: Mapping[Workload, float]) -> float:
        """The two tenants' requests differ in size, so sharing by requests would not pass for sharing by tokens."""
        asked = {HEAVY: Workload.CHAT, GREEDY: Workload.CODE}
        traces = {name: self._trace(kind, FLOOD / 2 * capacities[kind], seed=4) for name, kind in asked.items()}
        load = self._run(f"Two greedy tenants, weighted {HEAVY_WEIGHT} to 1", traces, True)
        window = WARM_SECONDS, self._seconds
        return load.tokens_per_second(*window, HEAVY) / load.tokens_per_second(*window)

    def _trace(self, workload: Workload, per_second: float, seed: int) -> Trace:
        return fitted(synthetic_trace(workload, max(10, round(per_second * self._seconds)), seed), per_second)

    def _run(
        self,
        what: str,
        traces: Mapping[str, Trace],
        has_tenants: bool,
        seconds: float = 0,
        rotates_keys: bool = False,
        conduct: Conduct | None = None,
    ) -> TenantLoad:
        tenants = [f"--tenant-keys={self.keys.folder}", f"--tenant-weight={HEAVY}={HEAVY_WEIGHT}"] * has_tenants
        with step(what):
            routers = [self._stack.start_router(*self._router_flags, *tenants) for _ in range(2)]
            load = TenantLoad(traces, [router.url for router in routers], self.keys, conduct or Conduct())
            asyncio.run(load.run(seconds or self._seconds, rotates_keys, {QUIET: QUIET_PATIENCE_SECONDS}))
        for router in routers:
            router.daemon.kill()
        return load


def _first_tokens(load: TenantLoad) -> list[float]:
    gave_up_at = max(each.began for each in load.exchanges[QUIET]) + QUIET_PATIENCE_SECONDS
    return [each.ttft if each.end is End.COMPLETE else gave_up_at - each.began for each in load.exchanges[QUIET]]


def _p90(values: list[float]) -> float:
    return statistics.quantiles(values, n=10, method="inclusive")[-1]


def tenants(seconds: float, has_objectives: bool) -> Verdict:
    with process_stack() as stack:
        with step("Start the engines"):
            for role in [*Role] * 2:
                stack.start_engine(role, MODEL, flags=[*ENGINE_FLAGS, f"--max-model-len={MOST_TOKENS}"])
            stack.wait_for_engines()
        story = Story(stack, seconds, list(Objectives().router_flags) if has_objectives else [])
        floods = {workload: story.flood(workload) for workload in Workload}
        share = story.heavy_share({workload: each["capacity"] for workload, each in floods.items()})
        costly = story.beside_costly_requests(
            *(floods[Workload.CHAT][name] for name in ("capacity", "quiet_p90_alone"))
        )
        answers = story.answers_while_clients_leave(floods[Workload.CODE]["capacity"])

    def each(name: str) -> list[float]:
        return [flood[name] for flood in floods.values()]

    figures: dict[str, object] = {
        "quiet_tenant_p90_ttft_vs_alone": max(each("p90_vs_alone")),
        **costly,
        "answers_vs_capacity_while_clients_leave": answers,
        "quiet_p90_vs_alone_with_no_tenants": min(each("p90_vs_alone_with_no_tenants")),
        "share_error": round(abs(share / (1 - share) / HEAVY_WEIGHT - 1), 3),  # of the ratio between the two
        "throughput_vs_no_tenants": min(each("throughput_vs_no_tenants")),
        "failed_during_key_rotation": sum(each("failed")),
        "key_rotations": story.keys.rotations,
    }
    return Verdict(figures | {str(workload): flood for workload, flood in floods.items()}, INVARIANTS, TARGETS)
