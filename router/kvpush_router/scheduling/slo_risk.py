"""Predicts whether streams keep to the objective for each token.

A stream that runs faster than the objective builds up *slack*, and a prompt's stall uses that up. One that ends before
it has made the rest good misses the objective. Nobody knows when an answer will end, so each token is given the same
chance of being the last. A prompt's *harm* is the number of streams that it is expected to make miss.
"""

import math

from kvpush_connector.contract import Role
from kvpush_connector.step_time import UNREACHABLE
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.scheduling.latency_model import BUSIEST, Computing, LatencyModel, Option
from kvpush_router.scheduling.load import FEW
from kvpush_router.scheduling.load_estimate import LoadEstimate

USABLE = 0.92  # the share of an objective that predictions may fill. The rest covers their errors
# The chance that later prompts keep off a stream on decode, since they count their harm to it. Without this, an
# overloaded fleet would see no hope for any request, and so never clear an endpoint for those that are on time.
SPARED = 0.5


class SloRisk:
    """Good for one request, at one moment."""

    def __init__(self, model: LatencyModel, tpot_seconds: float | None) -> None:
        self._model, self._tpot_seconds = model, tpot_seconds
        self._answer_tokens = model.estimates.answer_tokens.value
        self._tokens_per_step = max(1.0, model.estimates.tokens_per_step.value)
        self._harms: dict[Endpoint, float] = {}

    def chance_of_pace(self, option: Option) -> float:
        """That the request's own stream keeps to it, beside the prompts that are ahead and those that will come."""
        if self._tpot_seconds is None:
            return 1.0
        estimate, token_seconds = option.answering.estimate, option.answering.token_seconds
        if estimate.streams and token_seconds > USABLE * self._objective(estimate):
            return 0.0
        gain, share = self._gain(estimate, token_seconds), min(BUSIEST, estimate.prompt_share.value)
        ahead = max(0.0, estimate.backlog_seconds(self._model.now) - option.computing.first_token_seconds)
        taken = token_seconds * share / (1 - share) / gain  # the share of its slack that later prompts will take
        spared = SPARED if option.placement.endpoint.role is Role.DECODE else 0
        return self._lasts_for(ahead / gain) * (spared + (1 - spared) / (1 + math.pow(taken, 1.5)))

    def harm(self, option: Option) -> float:
        endpoint, computing = option.placement.endpoints[0], option.computing
        if self._tpot_seconds is None or not (estimate := computing.estimate).streams:
            return 0.0
        if endpoint not in self._harms:
            # A request that was late for its first token has missed already. This router's own stand for everyone's.
            on_time = 1 - endpoint.late_requests / endpoint.requests if endpoint.requests else 1
            with_siblings = computing.stalled_streams / estimate.streams
            self._harms[endpoint] = self._harm_on(estimate, computing) * on_time * with_siblings
        return self._harms[endpoint]

    def risk_of_starting_early(self, option: Option) -> float:
        """The chance that a stream misses because prefill's token came early, which lengthens its first gap."""
        if self._tpot_seconds is None:
            return 0.0
        return 1 - self._lasts_for(option.handoff_seconds / self._gain(option.answering.estimate))

    def _harm_on(self, estimate: LoadEstimate, computing: Computing) -> float:
        gain, objective, report = self._gain(estimate), self._objective(estimate), estimate.report
        pending, delay = computing.backlog_seconds, computing.work_seconds

        def added_misses(slack: float) -> float:
            return self._lasts_for(max(0.0, -slack) / gain) - self._lasts_for(max(0.0, delay - slack) / gain)

        slacks = [stream.tokens * objective - stream.seconds - pending for stream in report.some_streams]
        harm = sum(map(added_misses, slacks)) * report.streams / max(1, len(slacks))
        count = min(estimate.coming_streams, FEW)
        return harm + sum(added_misses(-pending * n / count) * estimate.coming_streams / count for n in range(count))

    def _lasts_for(self, tokens: float) -> float:
        """The chance that an answer goes on for that many more tokens."""
        return math.exp(-tokens / self._answer_tokens)

    def _objective(self, estimate: LoadEstimate) -> float:
        """One that is out of reach is raised, or every stream would count as lost."""
        return max(
            self._tpot_seconds or 0, UNREACHABLE * estimate.pace.step_seconds(0) / self._tokens_per_step / USABLE
        )

    def _gain(self, estimate: LoadEstimate, token_seconds: float | None = None) -> float:
        """The slack that a stream earns with each token."""
        objective = self._objective(estimate)
        return max(
            objective - (token_seconds or estimate.step_seconds / self._tokens_per_step), (1 - USABLE) * objective
        )
