"""Tells each engine's pods which adapters to have, and sums up what the engines say of them."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import mode

from kvpush_common import kinds, labels
from kvpush_common.text import plain_text
from kvpush_connector import adapter_report
from kvpush_connector.contract import Role
from kvpush_operator.api.spec import Adapter, Spec
from kvpush_operator.api.status import AdapterStatus
from kvpush_operator.engines import Engine
from kvpush_operator.manifests.adapters import adapters_annotation, origin_of, source_of
from kvpush_operator.plan.actions import Steps, annotate
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.revision_history import has_same_model, spec_of
from kvpush_operator.plan.trial import Trial


def adapter_steps(trial: Trial) -> Iterator[Steps]:
    """Engines of another model keep the adapters that they have, which were made for that one."""
    spec, observed = trial.spec, trial.observed
    engines = [each for each in observed.engines if each.pods[0].has_file_server]
    if not (
        spec.model.adapters or any(labels.ADAPTERS_ANNOTATION in it.pods[0].metadata.annotations for it in engines)
    ):
        return
    commits = {each.origin: each.commit for each in observed.adapters if each.commit}
    alike = [each for each in trial.revisions if each is trial.running or has_same_model(spec_of(each), spec)]
    for role in Role:
        wanted, revisions = adapters_annotation(spec, role, commits), {each.of(role) for each in alike}
        for pod in (pod for each in engines if each.role is role and each.revision in revisions for pod in each.pods):
            yield Steps(annotate(kinds.POD, pod, labels.ADAPTERS_ANNOTATION, wanted))


def lost_adapter(observed: Observed, new: Sequence[Engine]) -> str | None:
    """Says so if a new engine cannot load an adapter that an older one serves."""

    def said_by(engines: Iterable[Engine]) -> list[tuple[str, adapter_report.Adapter]]:
        endpoints = (each.name for engine in engines for each in engine.endpoints)
        return [(name, each) for name in endpoints for each in observed.findings.adapters.get(name, ())]

    older = said_by(each for each in observed.serving_engines if each not in new)
    served = {(each.name, each.origin) for _, each in older if each.is_current}
    lost = ((name, each) for name, each in said_by(new) if each.problem and (each.name, each.origin) in served)
    return next((plain_text(f"{name} cannot load adapter {each.name}: {each.problem}") for name, each in lost), None)


def adapter_statuses(spec: Spec, observed: Observed) -> list[AdapterStatus]:
    return [_status(spec, observed, each) for each in spec.model.adapters]


def _status(spec: Spec, observed: Observed, adapter: Adapter) -> AdapterStatus:
    """It keeps the commit that the first engines resolved, as the model does."""
    own, reports = (adapter.name, origin_of(adapter)), observed.findings.adapters
    before = next((each for each in observed.adapters if (each.name, each.origin) == own), None)
    if before and not reports and observed.serving_engines:  # a new leader has yet to ask
        return before
    said = {
        engine.name: [
            next((it for it in reports.get(each.name, ()) if (it.name, it.origin) == own and not it.is_retired), None)
            for each in engine.endpoints
        ]
        for engine in observed.serving_engines
    }
    loaded = [ends[0] for ends in said.values() if ends[0] and all(each and each.version for each in ends)]
    commit = (before and before.commit) or _most_common([each.commit for each in loaded])
    versions = [each.version for each in loaded if each.commit == commit]
    failures = (
        f"{name} cannot load it: {it.problem}" for name, ends in said.items() for it in ends if it and it.problem
    )
    if not all(source_of(spec, role, adapter) for role in Role if spec.desired(role)):
        problem = "The engines do not mount its claim. Use the model's claim, or mount it in engine.podTemplate."
    elif not all(each.pods[0].has_file_server for each in observed.serving_engines):
        problem = "Some engines have an older connector. To roll them, change engine.restartToken."
    elif len(set(versions)) > 1:
        problem = "Its files have changed since some engines loaded it. Change its revision."
    else:
        problem = next(map(plain_text, failures), "")
    version = _most_common(list(versions))
    return AdapterStatus(
        name=own[0], origin=own[1], commit=commit, version=version, loaded=len(versions), problem=problem or None
    )


def _most_common(values: list[str | None]) -> str | None:
    return mode(values) if values else None
