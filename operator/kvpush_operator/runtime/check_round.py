"""Runs the check that a new revision waits for, where that means asking its engines or its routers."""

import time
from collections import Counter
from dataclasses import replace

import aiohttp

from kvpush_common.kinds import Manifest
from kvpush_common.verify import engines as asked
from kvpush_common.verify.checker import Checker
from kvpush_common.verify.revisions import how_answers_differ
from kvpush_connector.contract import Role
from kvpush_operator.api.rollout import Check
from kvpush_operator.engines import Engine
from kvpush_operator.observe.cache import Key
from kvpush_operator.observe.clock import timestamp
from kvpush_operator.observe.observer import Observer
from kvpush_operator.plan.canary import judge_canary
from kvpush_operator.plan.counts import as_it_should_run
from kvpush_operator.plan.findings import PASSED, UNKNOWN, WRONG_ANSWERS, Verdict
from kvpush_operator.plan.problems import seconds_left
from kvpush_operator.plan.review import engines_to_compare
from kvpush_operator.plan.trial import Trial

LONGEST_PROMPT = 34_000  # enough to pass a chunk or a window of 32,768 tokens, in a model that has one
REQUEST_SECONDS = 60
TRIES, RETRY_SECONDS = 3, 10  # on engines that stay up and give no answer. A lost one is noticed sooner than that
WARMING_SECONDS = 60  # for which a canary's speed cannot fail it, or half its time if that is less
UNFINISHED = {
    Check.ANSWERS: ("NoAnswers", "The operator must be able to reach the engines."),
    Check.HANDOFF: ("NoWorkingPair", "Check that the nodes' security group allows all traffic to and from itself."),
}


class CheckRound:
    def __init__(self, observer: Observer, key: Key) -> None:
        self._observer, self._key = observer, key
        self._failed_tries, self._next_try_at = Counter[object](), 0.0

    async def __call__(self, resource: Manifest) -> int:
        if "check" not in resource.get("status", {}).get("rollout", {}):
            return 0
        if (inference := self._observer.specs.check(self._key, resource).valid) is None:
            return 0
        observed = self._observer.last_seen(self._key, resource)
        trial = Trial(as_it_should_run(inference, observed).spec, observed)
        if not (check := trial.check) or not trial.latest.created_at:
            return 0
        known = observed.findings.verdicts.get(about := (trial.latest.number, check), UNKNOWN)
        if check is Check.CANARY:
            verdict = self._judge_canary(trial)
        elif known.has_passed or known.reason == WRONG_ANSWERS or time.monotonic() < self._next_try_at:
            return 0
        else:
            verdict = await self._ask_engines(trial, check)
        self._observer.learn(self._key, replace(self._observer.findings(self._key), verdicts={about: verdict}))
        return 0

    async def _ask_engines(self, trial: Trial, check: Check) -> Verdict:
        """An old engine that gives no answer is no measure. So on the last try, the new one is held against itself."""
        choose = {Check.ANSWERS: engines_to_compare, Check.HANDOFF: _first_pair}.get(check)
        if not (pair := choose(trial) if choose else None):
            return UNKNOWN
        (one, other), tried = pair, (trial.latest.number, *(each.run for each in pair))
        is_last = self._failed_tries[tried] + 1 >= TRIES
        try:
            wrong = await self._find_wrong_answers(check, other if is_last and check is Check.ANSWERS else one, other)
        except asked.EngineFailed as error:
            self._next_try_at = time.monotonic() + RETRY_SECONDS
            self._failed_tries = Counter({tried: self._failed_tries[tried] + 1})
            reason, advice = UNFINISHED[check]
            return Verdict(False if is_last else None, reason, f"{error} {advice}")
        return Verdict(False, WRONG_ANSWERS, wrong) if wrong else PASSED

    async def _find_wrong_answers(self, check: Check, one: Engine, other: Engine) -> str | None:
        """Raises EngineFailed."""
        timeout = aiohttp.ClientTimeout(total=REQUEST_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout, cookie_jar=aiohttp.DummyCookieJar()) as session:
            first, second = await self._reach(session, one), await self._reach(session, other)
            if check is Check.ANSWERS:
                return await how_answers_differ(first, second)
            result = await Checker(LONGEST_PROMPT, is_short=True).check(first, second)
        if result.fault and not result.is_wrong:
            raise asked.EngineFailed(result.fault)
        return result.fault and f"From {one.name} to {other.name}: {result.fault}"

    async def _reach(self, session: aiohttp.ClientSession, engine: Engine) -> asked.Engine:
        if not (url := engine.endpoints[0].url):
            raise asked.EngineFailed(f"{engine.name} has no address.")
        credentials = await self._observer.poller.client.credentials(self._key, url)
        return await asked.Engine.identify(asked.Client(engine.name, url, session, credentials))

    def _judge_canary(self, trial: Trial) -> Verdict:
        canary, since = trial.asked.rollout.canary, trial.latest.canary_since
        if not (canary and since and trial.fallback_spec):
            return UNKNOWN
        reports = (each.canary for each in self._observer.reachability.last_reports(self._key).values())
        own = [each for each in reports if each and each.name == trial.canary_name]
        # Where prefill serves alone in decode's place, its speed tells nothing unless the two are of one size.
        has_decode = bool(trial.serving(trial.latest, [Role.DECODE]))
        compares_speed = has_decode or trial.asked.prefill.gpus == trial.fallback_spec.decode.gpus
        verdict = judge_canary((each.new for each in own), (each.old for each in own), compares_speed)
        is_warming = seconds_left(min(WARMING_SECONDS, canary.seconds // 2), since, timestamp()) > 0
        return UNKNOWN if is_warming and verdict.reason == "Slower" else verdict


def _first_pair(trial: Trial) -> tuple[Engine, Engine] | None:
    """It is within one zone if it can be. Only a fleet with no EFA spans zones, and its KV can cross them."""
    prefills, decodes = (trial.serving(trial.latest, [role]) for role in Role)
    return min(((p, d) for p in prefills for d in decodes), key=lambda it: it[0].zone != it[1].zone, default=None)
