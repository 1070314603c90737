"""What the operator's rounds have found out by asking engines and routers, for the next plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvpush_connector.adapter_report import Adapter
from kvpush_connector.contract import Start
from kvpush_operator.api.rollout import Check


@dataclass(frozen=True)
class Verdict:
    has_passed: bool | None  # none if it is too early to tell
    reason: str = ""
    message: str = ""


PASSED, UNKNOWN = Verdict(True), Verdict(None)
WRONG_ANSWERS, ADAPTER_FAILED = "WrongAnswers", "AdapterFailed"


@dataclass(frozen=True)
class Findings:
    verdicts: Mapping[tuple[int, Check], Verdict] = field(default_factory=dict)  # by a revision's number
    starts: Mapping[str, Start] = field(default_factory=dict)  # by pod uid
    adapters: Mapping[str, Sequence[Adapter]] = field(default_factory=dict)  # by endpoint
