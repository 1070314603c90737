"""Applies bad revisions and good ones to a 2P2D deployment that has no spare GPU, under two tenants' checked load.

It only applies each, and then runs `kvpush rollout status`. Whatever else happens is the operator's doing.
"""

import json
import random
import signal
import subprocess
import time
from collections.abc import Callable
from typing import Any

from kvpush_connector.contract import Role
from kvpush_lab import deploy
from kvpush_lab.cluster import images
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import Model
from kvpush_lab.errors import LabError
from kvpush_lab.fetch.models import PACED_CONFIG
from kvpush_lab.processes import run, wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.apis import Api
from kvpush_lab.scenarios.chaos_load import WORDS, ChaosLoad
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.load import Exchange, background_load
from kvpush_lab.scenarios.reference import count_wrong_answers
from kvpush_lab.scenarios.rollout import HALF_A_NODE
from kvpush_lab.scenarios.stage import count_failures, deployed, with_tenants
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.stack import KVPUSH
from kvpush_operator.manifests.installation import DEFAULT_NAMESPACE

NAME, MODEL = "revisions", Model.PACED_LONG
LONGEST_SECONDS = 600
CANARY = {"percent": 50, "seconds": 20}
TENANTS = ("chat", "agents")
PROMISES = (
    *("engines_stopped_by_preflight_faults", "wrong_answers", "failed_requests", "manual_steps"),
    *("good_revisions_refused", "spec_writes", "bad_revisions_accepted", "wrong_causes"),
)


def _with(*flags: str, **overrides: object) -> dict[str, Any]:
    return {
        "engine": {"args": [*MODEL.flags, *flags, *([f"--hf-overrides={json.dumps(overrides)}"] * bool(overrides))]}
    }


TWICE_AS_SLOW = {name: 2 * float(str(PACED_CONFIG[name])) for name in ("pace_base_ms", "pace_token_ms")}
# Each has its edit, and the reason and the words that the status must give.
BEFORE_ANY_STOP = {
    "mistyped_flag": (_with("--max-num-sqes=8"), "InvalidFlag", "Did you mean --max-num-seqs"),
    "unknown_vllm": ({"engine": {"image": images.UNQUALIFIED_VLLM}}, "UnsupportedVLLM", "spec.engine.image"),
    "missing_weights": ({"model": {"uri": f"pvc://{deploy.MODELS_CLAIM}/absent"}}, "ModelNotFound", "model.uri"),
}
ONCE_RUNNING = {
    "wrong_kv": (_with(pace_misplaces_pushes=True), "WrongAnswers", "Split answers are wrong"),
    "twice_as_slow": (_with(**TWICE_AS_SLOW), "Slower", "times the old revision's"),
    "other_answers": (_with(pace_seed=1), "WrongAnswers", "the weights are the same"),
}


class Story:
    def __init__(self, kubectl: Kubectl, good: dict[str, Any]) -> None:
        self._kubectl, self._good, self._edits = kubectl, good, 0
        self._first_generation = self._resource()["metadata"]["generation"]
        self.counts, self.seconds = dict.fromkeys(PROMISES, 0), dict[str, dict[str, int]]()

    def tell(self) -> None:
        for name, (edit, reason, words) in BEFORE_ANY_STOP.items():
            before = deploy.engine_containers(self._kubectl, NAME)
            self._apply_bad(name, edit, reason, words)
            self.counts["engines_stopped_by_preflight_faults"] += len(before - self._engines())
        self._apply_good("a flag", _with("--max-num-seqs=64"))
        self._apply_bad("wrong_kv", *ONCE_RUNNING["wrong_kv"])
        self._apply_good("prefill alone", {"prefill": {"args": ["--max-num-seqs=32"]}})
        self._apply_bad("twice_as_slow", *ONCE_RUNNING["twice_as_slow"])
        self._apply_good(
            "a restart, with two faults in its canary", {"engine": {"restartToken": "1"}}, self._two_faults
        )
        self._apply_bad("other_answers", *ONCE_RUNNING["other_answers"])
        self._apply_good("decode alone", {"decode": {"env": [{"name": "A_SETTING", "value": "1"}]}})
        self._undo()
        self.counts["spec_writes"] = self._resource()["metadata"]["generation"] - self._first_generation - self._edits

    def _apply_bad(self, name: str, edit: dict[str, Any], reason: str, words: str) -> None:
        with step(f"Apply a bad revision: {name}"):
            began = self._apply(edit)
            if self._follow():
                self.counts["bad_revisions_accepted"] += 1
                return
            refused_at, degraded = time.monotonic(), deploy.current_conditions(self._kubectl, NAME)["Degraded"]
            self.counts["wrong_causes"] += degraded["reason"] != reason or words not in degraded["message"]
            try:
                wait_until(self._is_at_full_strength, "the last good revision", LONGEST_SECONDS, interval=0.5)
            except LabError:
                self.counts["manual_steps"] += 1
            times = {"seconds_to_refuse": refused_at - began, "seconds_to_full_strength": time.monotonic() - refused_at}
            self.seconds[name] = {figure: round(seconds) for figure, seconds in times.items()}

    def _apply_good(self, title: str, edit: dict[str, Any], meanwhile: Callable[[], None] = lambda: None) -> None:
        with step(f"Apply a good revision: {title}"):
            self._apply(edit)
            meanwhile()
            self.counts["good_revisions_refused"] += not self._follow()
            self._good = self._edited(edit)

    def _undo(self) -> None:
        with step("Go back to the revision before, with `kvpush rollout undo`"):
            run(KVPUSH, "rollout", "undo", NAME, env=self._kubectl.environment())
            self._edits += 1
            self.counts["good_revisions_refused"] += not self._follow()
            console.print(run(KVPUSH, "rollout", "history", NAME, env=self._kubectl.environment()), markup=False)

    def _two_faults(self) -> None:
        """Kills the canary's decode engine, and the operator."""

        def canary() -> dict[str, Any] | None:
            latest = self._resource()["status"]["revisions"][-1]
            return latest if "canarySince" in latest and not latest.get("isGood") and "failure" not in latest else None

        revision = wait_until(canary, "the canary", LONGEST_SECONDS, interval=0.5)[Role.DECODE]
        Pod.find(self._kubectl, f"{NAME}-{Role.DECODE}-{revision}-0").signal(signal.SIGKILL)
        self._kubectl.within(DEFAULT_NAMESPACE)("delete", "pods", "--all", "--grace-period=1")

    def _apply(self, edit: dict[str, Any]) -> float:
        self._kubectl.apply(self._edited(edit))
        self._edits += 1
        return time.monotonic()

    def _edited(self, edit: dict[str, Any]) -> dict[str, Any]:
        spec = self._good["spec"]
        return self._good | {"spec": spec | {part: spec[part] | fields for part, fields in edit.items()}}

    def _follow(self) -> bool:
        """Returns whether the revision was rolled out."""
        command = [str(KVPUSH), "rollout", "status", NAME, f"--timeout={LONGEST_SECONDS}"]
        done = subprocess.run(command, env=self._kubectl.environment(), capture_output=True, text=True, check=False)
        console.print(done.stdout + done.stderr, markup=False, soft_wrap=True)
        if "has not ended" in done.stderr:
            raise LabError("a rollout has neither ended nor been held back")
        return not done.returncode

    def _is_at_full_strength(self) -> bool:
        status, progressing = self._resource()["status"], deploy.current_conditions(self._kubectl, NAME)["Progressing"]
        return progressing["reason"] == "HeldBack" and all(status[role]["ready"] == 2 for role in Role)

    def _engines(self) -> set[str]:
        return deploy.engine_containers(self._kubectl, NAME)

    def _resource(self) -> Any:
        return self._kubectl.get("di", NAME)


def bad_revisions(kubectl: Kubectl) -> Verdict:
    two, zone = HALF_A_NODE | {"replicas": 2}, {"zone": "us-west-2a"}
    good = deploy.lab_resource(NAME, MODEL, prefill=two, decode=two, placement=zone, rollout={"canary": CANARY})
    good = with_tenants(kubectl, good, TENANTS)
    with deployed(kubectl, good) as url, background_load(url, _requests(), clients=6) as exchanges:
        story = Story(kubectl, good)
        story.tell()
    figures: dict[str, object] = {
        **story.counts,
        "failed_requests": count_failures(exchanges),
        "wrong_answers": count_wrong_answers(exchanges, MODEL),
        "requests": len(exchanges),
        "split_requests": sum(each.served.startswith("split") for each in exchanges),
        **story.seconds,
    }
    # With too few split requests, wrong KV could have reached no user whatever the operator did.
    return Verdict(figures, dict.fromkeys(PROMISES, ("==", 0)) | {"split_requests": (">=", len(exchanges) // 10)})


def _requests() -> Callable[[], Exchange]:
    """One tenant's prompts are all new, and the other's are the turns of sessions."""
    chance, sessions = random.Random(1), ChaosLoad()

    def chat() -> Exchange:
        tenant, prompt = chance.choice(TENANTS), " ".join(chance.choices(WORDS, k=chance.choice((100, 700, 1500))))
        fields = {"messages": sessions.next_turn()} if tenant == "agents" else {}
        return Exchange(prompt, chance.choice((16, 32, 64)), Api.CHAT, fields=fields, headers={"X-Api-Key": tenant})

    return chat
