"""Whether a pair works, as far as this router has seen.

A pair is in one of three states:

    new      It has never been probed. A probe that passes makes it warm.
    warm     It takes users' requests. A failed handoff or probe makes it failed.
    failed   It backs off, for longer after each failure in a row. Then it is probed, and a pass makes it warm again.

With probes turned off, users' requests do the probes' work: a pair is used whenever it is not backing off.
"""

from dataclasses import dataclass

from kvpush_connector.contract import PushKind

BACKOFF_SECONDS = (0.25, 1, 2, 4, 8, 10)
PROBE_WAIT_SECONDS = 3  # how long a request may wait for a pair's probe, rather than be served on one engine


@dataclass(eq=False)
class PairHealth:
    has_met: bool = False  # the endpoints have shaken hands
    is_warm: bool = False
    failures: int = 0  # in a row
    backoff_until: float = 0.0
    measured_at: float = 0.0  # when a push that shows the bandwidth last ended
    awaits_probe_since: float | None = None
    # The rest is kept by `push_times`.
    push_number: int = 0  # of the last push whose time is known
    evidence: float = 0.0  # that the link is slow, counted in very slow pushes
    slow_until: float = 0.0  # the router steps aside until then
    slowdown: float = 1.0  # of the push that made it do so, against what the plan expects
    surprises: int = 0  # pushes in a row that the plan did not expect
    wants_probe: bool = False  # at once

    def works(self, now: float, probing: bool) -> bool:
        """Whether users' requests may use the pair."""
        return self.is_warm and not self.failures if probing else self.backoff_until <= now

    def awaits_probe(self, now: float) -> bool:
        """Whether a probe is about to say if the pair works. That is so for a new pair, and after a first failure."""
        return self.awaits_probe_since is not None and now < self.awaits_probe_since + PROBE_WAIT_SECONDS

    def record_push(self, tokens: int, is_timed: bool, now: float) -> None:
        if is_timed and PushKind.of(tokens, self.has_met) is PushKind.LARGE:
            self.measured_at = now
        self.has_met = True

    def record_passed_probe(self, now: float) -> None:
        self.is_warm, self.measured_at = True, now
        self.clear_failures()

    def record_failure(self, now: float) -> None:
        """Starts a backoff. Requests that were under way together fail together, so those count as one failure."""
        if now >= self.backoff_until:
            self.backoff_until = now + BACKOFF_SECONDS[min(self.failures, len(BACKOFF_SECONDS) - 1)]
            self.awaits_probe_since = now if self.is_warm and not self.failures else None
            self.failures += 1

    def clear_failures(self) -> None:
        """Forgets the pair's failures, because it works again."""
        self.failures, self.backoff_until, self.awaits_probe_since = 0, 0.0, None
