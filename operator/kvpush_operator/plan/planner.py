"""The one function that decides what the operator does to a resource's children and pods."""

from collections.abc import Iterator

from kvpush_operator.plan.actions import Steps
from kvpush_operator.plan.adapters import adapter_steps
from kvpush_operator.plan.children import child_steps, commit_notes
from kvpush_operator.plan.inputs import Inputs
from kvpush_operator.plan.pod_removal import repair, urgent_removals
from kvpush_operator.plan.pod_upkeep import pod_upkeep
from kvpush_operator.plan.preflight import preflight_steps
from kvpush_operator.plan.review import review


def plan(inputs: Inputs) -> Iterator[Steps]:
    """Yields groups of steps that fail apart from each other.

    Lost pods come first and need no spec. So they are replaced even while an edit is invalid, is refused, or makes
    the rest of this function raise.
    """
    yield from (removals := urgent_removals(inputs))
    yield from pod_upkeep(inputs)
    is_stopping_engines = bool(removals) or any(each.stopping for each in inputs.observed.engine_sets)
    if desired := inputs.desired:
        yield Steps(list(review(desired.written, desired.trial, inputs.now)), is_for_spec=True)
        steps, shrinks = child_steps(inputs, desired)
        is_stopping_engines |= shrinks
        yield steps
        yield Steps(list(preflight_steps(desired, inputs.now)), is_for_spec=True)
        yield from commit_notes(inputs.observed, desired)
        yield from adapter_steps(desired.trial)
    if not is_stopping_engines:  # a disruption budget would not yet count those
        yield repair(inputs)
