"""A cluster in memory, on which the real `plan` and `Actor` run with no API server.

It has the StatefulSet controller's rules and one node for each pod. Each `tick` is one reconcile, and one step in the
life of every pod: created, running, ready; or terminating, gone.

A flag in an engine's args gives it a fault: see `FAULTS`.
"""

import copy
import itertools
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import msgspec

from kvpush_common import kinds, labels
from kvpush_common.router_contract import Contact, RouterReport
from kvpush_connector.contract import PREFLIGHT_PASSED, Connector, Identity, Role
from kvpush_connector.internal_key import InternalKey
from kvpush_operator.act.actor import Actor
from kvpush_operator.act.applier import Applier
from kvpush_operator.api.resource import InvalidResource, read_inference, read_status
from kvpush_operator.api.rollout import Check
from kvpush_operator.api.status import AutoscalingStatus, Status
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.observe.cache import Cache, Key
from kvpush_operator.plan.counts import as_it_should_run
from kvpush_operator.plan.findings import PASSED, Findings, Verdict
from kvpush_operator.plan.inputs import Desired, History, Inputs
from kvpush_operator.plan.pins import choose_pins
from kvpush_operator.plan.planner import plan
from kvpush_operator.plan.reachability import ReachabilityTracker
from kvpush_operator.plan.review import engines_to_compare
from kvpush_operator.plan.status import StatusContext, build_status
from kvpush_operator.plan.trial import Trial
from kvpush_operator.views.base import Object

KEY, UID, TICK_SECONDS, LOST_SECONDS = Key("ns", "qwen"), "resource", 10, 30
FAULTS = {
    Check.PREFLIGHT: "--mistyped",
    Check.ANSWERS: "--wrong-answers",
    Check.HANDOFF: "--wrong-kv",
    Check.CANARY: "--slow",
    Check.CRASHES: "--crashes",
}


def merged(live, patch):
    if not isinstance(patch, dict):
        return patch
    live = live if isinstance(live, dict) else {}
    both = live | {name: merged(live.get(name), value) for name, value in patch.items()}
    return {name: value for name, value in both.items() if value is not None}


class PaperCluster:
    def __init__(self, manifest):
        self.cache, self.objects, self.events, self.history = Cache(), {}, [], History()
        self.dead_nodes, self.due_restarts, self.refuses = set(), {}, lambda manifest: None
        self.missing_images = set()  # of sidecars
        self.held = set()  # the names of the pods that someone's finalizer keeps
        self.status, self.findings, self._began_at = {}, Findings(), datetime.now(UTC)
        self._numbers, self._tracker, self._clock = itertools.count(1), ReachabilityTracker(), 0
        self._actor = Actor(self, self.cache, Applier(self, self.cache), lambda key, seconds: None)
        self.edit(manifest)

    def edit(self, manifest):
        self.resource = merged(manifest, {"metadata": {"namespace": KEY.namespace, "uid": UID}})

    @property
    def observed(self):
        status = read_status({"status": self.status})
        stored = {"revisions": status.revisions or (), "autoscaling": status.autoscaling or AutoscalingStatus()}
        known = {"reachability": self._tracker.reachability, "findings": self.findings}
        return replace(self.cache.observe(KEY, UID), **stored, **known)

    @property
    def now(self):
        return (self._began_at + timedelta(seconds=self._clock)).strftime("%Y-%m-%dT%H:%M:%SZ")

    @property
    def trial(self):
        return self._desired(self.observed).trial

    def report(self):
        asked = as_it_should_run(read_inference(self.resource), self.observed)
        return build_status(
            StatusContext(Status(has_served=bool(self.trial.running.is_good)), 1, self.now), asked, self.observed, None
        )

    def marks(self, role):
        return self.objects[kinds.SERVICE, f"{KEY.name}-{role}"]["metadata"]["labels"]

    def crash(self, pod, times, seconds_ago=0):
        """Its engine is running again at once."""
        at = (datetime.fromisoformat(self.now) - timedelta(seconds=seconds_ago)).strftime("%Y-%m-%dT%H:%M:%SZ")
        ended = {"terminated": {"exitCode": 1, "finishedAt": at}}
        self._report_container(pod, restartCount=times, state={"running": {"startedAt": at}}, lastState=ended)

    def forget_revisions(self):
        """Leaves what an operator that kept no revisions would have."""
        self.status.pop("revisions")
        for each in self.observed.stateful_sets:
            older = {"annotations": {labels.TEMPLATE_VERSION_ANNOTATION: "3"}}
            self._store(kinds.STATEFUL_SET, each.name, {"metadata": older})

    def restart_operator(self):
        self.findings, self.history = Findings(), History()

    async def tick(self):
        self._clock += TICK_SECONDS
        self._run_pods()
        self._make_pods()
        self._poll()
        observed = self.observed
        inputs = Inputs(observed, self._desired(observed), self.now, self.history, due_restarts=self.due_restarts)
        await self._actor.act(KEY, self.resource, plan(inputs), self.history)
        if inputs.desired:
            self._run_check(self.trial)

    def _run_check(self, trial):
        """Stands for the round that asks the engines and the routers."""
        can_run = {
            Check.ANSWERS: engines_to_compare(trial),
            Check.HANDOFF: all(trial.serving(trial.latest, [role]) for role in Role),
            Check.CANARY: trial.latest.canary_since,
        }
        if trial.latest.created_at and can_run.get(trial.check):
            verdict = (
                Verdict(False, "WrongAnswers", "It is bad.") if FAULTS[trial.check] in trial.latest.spec else PASSED
            )
            self.findings = Findings({(trial.latest.number, trial.check): verdict})

    async def run(self, ticks=40):
        """Returns what was observed after each tick."""
        return [await self.tick() or self.observed for _ in range(ticks)]

    def _desired(self, observed):
        try:
            written = read_inference(self.resource)
        except InvalidResource:
            return None
        trial = Trial(as_it_should_run(written, observed).spec, observed)
        pins = choose_pins(trial.spec, observed, Status())
        return Desired(written, trial, pins, Installation("kvpush:test"), InternalKey("0" * 64))

    def _poll(self):
        """Stands for one router that is always well."""
        pods = self.cache.pods(KEY)
        contacts = {pod.url: Contact.SERVING if pod.is_ready else Contact.SILENT for pod in pods if pod.url}
        self._tracker.update(
            pods, {"router": RouterReport(None, contacts)}, self.dead_nodes, (), LOST_SECONDS, self._clock
        )

    def _run_pods(self):
        for pod in self.observed.preflights:
            identity = msgspec.json.encode(Identity("", Role.PREFILL, Connector.KV_PUSH, "", 0, 1)).decode()
            ended = {"exitCode": 0, "message": PREFLIGHT_PASSED + identity}
            containers = self.objects[kinds.POD, pod.name]["spec"]["containers"]
            if FAULTS[Check.PREFLIGHT] in containers[0]["args"]:
                ended = {"exitCode": 1, "message": "kvpush: InvalidFlag: unrecognized arguments: --mistyped"}
            self._report_container(pod, state={"terminated": ended})
            if any(each["image"] in self.missing_images for each in containers[1:]):
                sidecar = {"name": containers[1]["name"], "state": {"waiting": {"reason": "ImagePullBackOff"}}}
                self.objects[kinds.POD, pod.name]["status"]["containerStatuses"].append(sidecar)
                self._store(kinds.POD, pod.name, {})
        for pod in self.cache.pods(KEY):
            number, is_dead = next(self._numbers), pod.spec.node_name in self.dead_nodes
            if pod.is_terminating and pod.name in self.held:
                self._store(kinds.POD, pod.name, {"metadata": {"deletionGracePeriodSeconds": 0}})
            elif pod.is_terminating and not is_dead:
                self._remove(kinds.POD, pod.name)
            elif not pod.spec.node_name:
                placed = {"spec": {"nodeName": f"node-{number}"}, "status": {"podIP": f"fd00::{number:x}"}}
                self._store(kinds.POD, pod.name, placed)
            elif pod.label("crashes"):
                ended = {"exitCode": 1, "finishedAt": self.now}
                self._report_container(pod, restartCount=pod.crashes, lastState={"terminated": ended})
            elif pod.is_ready == is_dead:
                self._store(
                    kinds.POD, pod.name, {"status": {"conditions": [{"type": "Ready", "status": str(not is_dead)}]}}
                )

    def _report_container(self, pod, **status):
        self._store(kinds.POD, pod.name, {"status": {"containerStatuses": [{"name": "vllm", **status}]}})

    def _make_pods(self):
        wanted = set()
        for owner in self.observed.stateful_sets:
            template, start = (
                self.objects[kinds.STATEFUL_SET, owner.name]["spec"]["template"],
                owner.spec.ordinals.start,
            )
            for name in (f"{owner.name}-{n}" for n in range(start, start + owner.spec.replicas)):
                wanted.add(name)
                if (kinds.POD, name) not in self.objects:
                    own = template["spec"]["containers"][0]
                    crashes = {"labels": {"crashes": "yes"}} if FAULTS[Check.CRASHES] in own["args"] else {}
                    spec = {"containers": [{"name": "vllm", "ports": own["ports"]}]}
                    self._store(kinds.POD, name, {"metadata": merged(template["metadata"], crashes), "spec": spec})
        for pod in self.cache.pods(KEY):
            if pod.name not in wanted and not pod.is_terminating:
                self._stop(pod.name)

    def _store(self, kind, name, changes):
        number = next(self._numbers)
        new = {"name": name, "namespace": KEY.namespace, "uid": f"uid-{number}", "creationTimestamp": self.now}
        stored = merged(self.objects.get((kind, name), {"metadata": new}), copy.deepcopy(changes))
        self.objects[kind, name] = merged(stored, {"metadata": {"resourceVersion": str(number)}})
        self.cache.put(kind, self.objects[kind, name])
        return self.objects[kind, name]

    def _stop(self, name):
        self._store(kinds.POD, name, {"metadata": {"deletionTimestamp": self.now}})

    def _remove(self, kind, name):
        self.cache.remove(kind, Object.parse(self.objects.pop((kind, name))))

    # What the actor asks of Kube.

    async def apply(self, kind, manifest):
        self.refuses(manifest)
        if kind is kinds.SERVICE:  # whose labels come and go
            self.objects.get((kind, manifest["metadata"]["name"]), {"metadata": {}})["metadata"].pop("labels", None)
        return self._store(kind, manifest["metadata"]["name"], manifest)

    async def get(self, kind, namespace, name):
        return self.objects.get((kind, name))

    async def merge_patch(self, kind, namespace, name, patch, subresource=""):
        if kind is kinds.INFERENCE:
            self.status = merged(self.status, patch["status"])
            return merged(self.resource, {"metadata": {"resourceVersion": str(next(self._numbers))}})
        return self._store(kind, name, patch)

    async def delete(self, kind, namespace, name, uid, force=False):
        is_gradual = kind is kinds.POD and not force and labels.PREFLIGHT_ROLE not in name
        self._stop(name) if is_gradual else self._remove(kind, name)

    async def evict(self, namespace, name, uid):
        self.refuses({"kind": "Eviction"})
        self._stop(name)
        return True

    async def create(self, kind, manifest):
        if kind is kinds.EVENT:
            return self.events.append(manifest["reason"])
        name = f"{manifest['metadata']['generateName']}{next(self._numbers)}"
        return self._store(kind, name, merged(manifest, {"metadata": {"name": name}}))
