"""Checks each pair's split answers against unsplit ones. Pairs of the same kind share those reference answers."""

import asyncio
import random
from dataclasses import dataclass, field

from kvpush_common.text import plain_text
from kvpush_common.verify import comparison
from kvpush_common.verify.comparison import Answer
from kvpush_common.verify.engines import ANSWER_TOKENS, Engine, EngineFailed, new_id, split_answer
from kvpush_common.verify.lengths import choose_lengths, few_lengths
from kvpush_common.verify.speed import Speed, Totals, read_totals, speed_between, transfers_between
from kvpush_connector.contract import METRICS_ROUTE, Connector, Layout
from kvpush_connector.pair_rules import why_cannot_pair

TOKEN_IDS = range(100, 1000)  # which every vocabulary has
TRIES = 3  # prompts, at a length whose first answer was off
CACHE_SHARE = 0.5  # the most of an engine's cache that one prompt may take
COUNTERS_SECONDS = 10  # that an engine may take to count a transfer
POLLS = 25
# For an engine that does not give its layout. Past this window, the edges are also those of the smaller common ones.
ASSUMED_LAYOUT = Layout(block_tokens=16, chunk_tokens=2048, max_tokens=4096, dtype="bfloat16", window_tokens=1024)


@dataclass
class PairResult:
    prefill: str
    decode: str
    fault: str | None = None
    is_wrong: bool = False  # its fault is in the answers, and not that it gave none
    backend: str | None = None
    provider: str | None = None
    lengths: list[int] = field(default_factory=list)  # that were checked
    wrong_lengths: list[int] = field(default_factory=list)
    skipped_lengths: list[int] = field(default_factory=list)
    is_layout_assumed: bool = False
    difference: float | None = None  # the largest between a split answer and an unsplit one
    noise: float | None = None  # between two unsplit ones
    limit: float | None = None
    speed: Speed = field(default_factory=Speed)


@dataclass(frozen=True)
class Reference:
    prompt: list[int]
    answer: Answer
    noise: float  # between the prefill engine's run and the decode engine's
    own_noise: float  # between two runs on the decode engine


References = dict[tuple[int, int], Reference]  # by length and try


class Checker:
    def __init__(self, longest_prompt: int, is_short: bool = False) -> None:
        self._longest, self._choose_lengths = longest_prompt, few_lengths if is_short else choose_lengths
        self._references: dict[object, References] = {}  # by kind of pair

    async def check(self, prefill: Engine, decode: Engine) -> PairResult:
        result = PairResult(prefill.client.name, decode.client.name)
        result.backend, result.provider = prefill.identity.backend, prefill.identity.fabric_provider
        try:
            unfit = _own_problem(prefill) or _own_problem(decode) or why_cannot_pair(prefill.identity, decode.identity)
            result.fault = unfit or await self._find_fault(prefill, decode, result)
        except EngineFailed as failure:
            result.fault = str(failure)
        if result.fault:  # one of these engines may have spoilt the references, so the next pair makes its own
            self._references.pop((_kind(prefill), _kind(decode)), None)
        return result

    async def _find_fault(self, prefill: Engine, decode: Engine, result: PairResult) -> str | None:
        layout, result.is_layout_assumed = prefill.identity.layout or ASSUMED_LAYOUT, not prefill.identity.layout
        lengths, result.skipped_lengths = self._choose_lengths(
            layout, longest_prompt_for(self._longest, prefill, decode)
        )
        references = self._references.setdefault((_kind(prefill), _kind(decode)), {})
        distances: dict[int, list[float]] = {}

        async def compare(length: int) -> None:
            key = length, len(distances.setdefault(length, []))
            if key not in references:
                references[key] = await _make_reference(prefill, decode, length)
            try:
                answer = await split_answer(prefill, decode, references[key].prompt)
            except EngineFailed as failure:
                raise EngineFailed(f"The handoff of {length} tokens failed. {failure}") from failure
            distances[length].append(comparison.distance(answer, references[key].answer))

        def noise() -> float:
            return comparison.noise_of(reference.noise for reference in references.values())

        before = await _totals(prefill, decode)
        for length in lengths:
            await compare(length)
            result.lengths.append(length)
        if comparison.limit_for(noise(), layout.dtype) > comparison.limit_for(0, layout.dtype):  # noise has raised it
            await _repeat_the_noisiest(references, prefill, decode)
        for length in lengths:
            if distances[length][0] > comparison.limit_for(noise(), layout.dtype):
                for _ in range(TRIES - 1):
                    await compare(length)

        result.noise, result.difference = noise(), max(map(max, distances.values()))
        limit = result.limit = comparison.limit_for(result.noise, layout.dtype)
        result.wrong_lengths = [length for length in lengths if comparison.is_wrong(distances[length], limit)]
        handoffs = sum(map(len, distances.values()))
        after = await _totals_once_counted(prefill, decode, before, handoffs)
        result.speed, pushes = speed_between(before, after), transfers_between(before, after)
        own_noise = comparison.noise_of(reference.own_noise for reference in references.values())
        are_alike = prefill.identity.tensor_parallel_size == decode.identity.tensor_parallel_size
        do_engines_differ = result.noise > comparison.most_noise(own_noise, layout.dtype, are_alike)
        result.is_wrong = do_engines_differ or bool(result.wrong_lengths)
        if do_engines_differ:
            return f"These engines' own unsplit answers differ by {result.noise:.2g}. Check their weights and GPUs."
        if result.wrong_lengths:
            return f"Split answers are wrong for prompts of {', '.join(map(str, result.wrong_lengths))} tokens."
        if pushes < handoffs and prefill.identity.connector is Connector.KV_PUSH:
            return f"The answers are right, but prefill counted only {pushes:.0f} pushes for {handoffs} handoffs."
        return None


def longest_prompt_for(wanted: int, *engines: Engine) -> int:
    contexts = [engine.max_tokens - ANSWER_TOKENS for engine in engines if engine.max_tokens]
    caches = [int(e.identity.kv_cache_tokens * CACHE_SHARE) for e in engines if e.identity.kv_cache_tokens]
    return min([wanted, *contexts, *caches])


def _own_problem(engine: Engine) -> str | None:
    problem = engine.identity.problem
    return problem and f"{engine.client.name} reports a problem: {plain_text(problem)}"


def _kind(engine: Engine) -> object:
    return engine.identity.pairing_key, engine.identity.tensor_parallel_size, engine.identity.layout


async def _make_reference(prefill: Engine, decode: Engine, length: int) -> Reference:
    """Runs each prompt unsplit twice, to measure the noise.

    The two runs differ as a split run may: in the GPU, and in how much of the prompt is cached.
    """
    prompt, salt = random.choices(TOKEN_IDS, k=length), new_id()
    cold = await prefill.answer(prompt, salt)
    cold_on_decode = await decode.answer(prompt, salt)
    cached = await decode.answer(prompt, salt)
    return Reference(prompt, cold, comparison.distance(cold, cached), comparison.distance(cold_on_decode, cached))


async def _repeat_the_noisiest(references: References, prefill: Engine, decode: Engine) -> None:
    """Adds prompts of the noisiest length, until there are enough to tell an outlier from noise.

    Among a few, one outlier would count as engines that differ, or raise the limit above a wrong answer.
    """
    length, _ = max(references, key=lambda key: references[key].noise)
    while len(references) < comparison.RUNS_FOR_AN_OUTLIER:
        tries = sum(each == length for each, _ in references)
        references[length, tries] = await _make_reference(prefill, decode, length)


async def _totals(prefill: Engine, decode: Engine) -> Totals:
    is_ours = prefill.identity.connector is Connector.KV_PUSH
    counter = decode if prefill.identity.connector is Connector.NIXL_PULL else prefill
    page = await counter.client.call(METRICS_ROUTE if is_ours else "/metrics")
    peer = decode.identity.engine_id if is_ours else None
    ranks = counter.identity.tensor_parallel_size * counter.identity.pipeline_parallel_size
    try:
        return read_totals(page.decode(errors="replace"), peer, ranks)
    except ValueError as error:
        raise EngineFailed(f"{counter.client.name}'s metrics cannot be read.") from error


async def _totals_once_counted(prefill: Engine, decode: Engine, before: Totals, handoffs: int) -> Totals:
    for _ in range(POLLS):
        after = await _totals(prefill, decode)
        if transfers_between(before, after) >= handoffs:
            break
        await asyncio.sleep(COUNTERS_SECONDS / POLLS)
    return after
