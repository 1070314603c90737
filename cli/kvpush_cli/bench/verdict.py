"""Says in plain words what a benchmark has shown, and what it has not."""

from collections import Counter
from collections.abc import Iterator

from kvpush_capacity.bench.protocol import System
from kvpush_capacity.bench.results import LEAST_DIFFERENCE
from kvpush_capacity.trial import least_seconds
from kvpush_cli.bench.report import Report
from kvpush_common.text import plain_text

FEW_REQUESTS = 50


def verdict(report: Report) -> str:
    sentences = [_against_unsplit(report)]
    fixed = report.compare(System.FIXED, System.CONFIGURED) if System.FIXED in report.repeats else None
    if fixed and not fixed.is_noise:
        advice = ": try router.roles: Fixed" * (fixed.ratio > 1)
        sentences.append(f"Fixed roles serve {fixed.ratio:.2f} times the rate of the present settings{advice}.")
    ours = report.compare(System.CONFIGURED, System.UNSPLIT)
    has_won = (ours.ratio > 1 and not ours.is_noise) if ours else not any(report.good_rates(System.UNSPLIT))
    if not report.inference.spec.objectives.explicit() and not (has_won and all(report.good_rates(System.CONFIGURED))):
        sentences.append("Its routers have no objectives to aim at, so set spec.objectives and run this again.")
    if any(_limited_by_generator(report)):
        sentences.insert(0, "The load generator was the limit, so this may say little about the engines.")
    return " ".join(sentences)


def _against_unsplit(report: Report) -> str:
    name, it = report.inference.name, report.compare(System.CONFIGURED, System.UNSPLIT)
    if it is None:
        rates, others = report.good_rates(System.CONFIGURED), report.good_rates(System.UNSPLIT)
        if all(rates) and not any(others):
            return "kvpush wins. The same GPUs unsplit met the objectives at no rate."
        if all(others) and not any(rates):
            return f"Unsplit wins. As configured, {name} met the objectives at no rate."
        failed = [each for each in (System.CONFIGURED, System.UNSPLIT) if not all(report.good_rates(each))]
        return f"There is no ratio, because {' and '.join(failed)} met the objectives at no rate in some repeat."
    ratio = f"{it.ratio:.2f} times the rate of the same GPUs unsplit"
    if it.low is None:
        return f"As configured, {name} served {ratio}. One repeat cannot tell that from noise."
    ratio += f" ({it.low:.2f} to {it.high:.2f}, with 95% confidence)"
    if it.is_noise:
        more = " More --repeats would narrow that." * (abs(it.ratio - 1) >= LEAST_DIFFERENCE)
        return f"No difference is shown. As configured, {name} served {ratio}, which is within the noise.{more}"
    return f"{'kvpush wins' if it.ratio > 1 else 'Unsplit wins'}. As configured, {name} serves {ratio}."


def cautions(report: Report) -> list[str]:
    return list(_cautions(report))


def _cautions(report: Report) -> Iterator[str]:
    if report.stopped:
        yield f"It stopped early, and has only the repeats that it had finished: {plain_text(report.stopped)}"
    spec = report.inference.spec
    if not spec.has_one_role and spec.prefill.parallelism != spec.decode.parallelism:
        yield "Unsplit used the engines as they are, and their sizes differ. `kvpush size` tries it with other sizes."
    if report.may_have_users:
        yield "Any users' requests took a share of the engines, and are not counted."
    if limited := list(_limited_by_generator(report)):
        yield f"The load generator could not keep up ({', '.join(limited)}). Raise --clients, or free CPUs on its node."
    for system, repeats in report.repeats.items():
        failed = [each.first_failed for each in repeats]
        if any(each and each.routers_were_the_limit for each in failed):
            yield f"A router was at the limit of its core ({system}). Raise router.replicas."
        if not all(failed):
            yield f"No rate that was tried failed ({system}), so its figure is only a floor."
        errors = sum((Counter(trial.errors) for each in repeats for trial in each.trials), Counter[str]())
        for error, count in errors.most_common(1):
            yield f"{count:,} requests failed ({system}) with {error}"
    bests = (each.best for repeats in report.repeats.values() for each in repeats)
    if (fewest := min((each.requests for each in bests if each), default=FEW_REQUESTS)) < FEW_REQUESTS:
        yield f"A trial counted only {fewest} requests, so its share is rough. Raise --seconds."
    if report.seconds < (least := round(least_seconds(report.load, report.objectives))):
        yield f"Trials of under {least} s are only bursts for this load, so the rates may be too high."
    if report.prompt_scale != 1:
        yield f"The model's tokenizer made prompts {report.prompt_scale:.2f} times as long as the load says."


def _limited_by_generator(report: Report) -> Iterator[System]:
    for system, repeats in report.repeats.items():
        if any(each.first_failed and each.first_failed.generator_was_the_limit for each in repeats):
            yield system
