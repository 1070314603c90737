"""Holds a class of vLLM's against the protocol that describes it."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from kvpush_connector.compatibility import UnknownVllm, check_vllm_version


@contextmanager
def importing_vllm() -> Iterator[None]:
    check_vllm_version()
    try:
        yield
    except ImportError as error:
        raise UnknownVllm(f"this vLLM is not as expected: {error.msg}") from error


def differences(subject: type | ModuleType, protocol: type) -> Iterator[str]:
    """Names each of the protocol's members that the subject lacks, and each method that we could not call.

    It needs no instance: an attribute counts if it is a field, or if one of the class's methods sets it.
    """
    declared = [each for each in reversed(protocol.__mro__) if each.__module__ == protocol.__module__]
    methods = {name: each for cls in declared for name, each in vars(cls).items() if inspect.isfunction(each)}
    methods = {name: method for name, method in methods.items() if not name.startswith("__")}
    absent = [name for cls in declared for name in inspect.get_annotations(cls) if not hasattr(subject, name)]
    fields = set(_fields_of(subject)) if absent and isinstance(subject, type) else set()
    yield from (f"{subject.__name__} lacks {name}" for name in absent if name not in fields)
    for name, method in methods.items():
        if not hasattr(subject, name):
            yield f"{subject.__name__} lacks {name}"
        elif not _can_call(getattr(subject, name), method):
            yield f"{subject.__name__}.{name} now takes {inspect.signature(getattr(subject, name))}"


def _fields_of(subject: type) -> Iterator[str]:
    for cls in subject.__mro__:
        yield from inspect.get_annotations(cls)
        for method in filter(inspect.isfunction, vars(cls).values()):
            steps = dis.get_instructions(inspect.unwrap(method))
            yield from (step.argval for step in steps if step.opname == "STORE_ATTR")


def _can_call(theirs: object, ours: object) -> bool:
    """Theirs must start with our parameters, and need no other. A positional-only one may have any name."""
    their_parameters, our_parameters = _parameters(theirs), _parameters(ours)
    is_open = any(each.kind is each.VAR_POSITIONAL for each in our_parameters)  # we pass on whatever else comes
    our_parameters = [each for each in our_parameters if each.kind is not each.VAR_POSITIONAL]
    shared, others = their_parameters[: len(our_parameters)], their_parameters[len(our_parameters) :]
    needs_more = any(e.default is e.empty and e.kind not in (e.VAR_POSITIONAL, e.VAR_KEYWORD) for e in others)
    return (
        len(shared) == len(our_parameters)
        and all(a.name == b.name or b.kind is b.POSITIONAL_ONLY for a, b in zip(shared, our_parameters, strict=True))
        and (is_open or not needs_more)
    )


def _parameters(function: object) -> list[inspect.Parameter]:
    assert callable(function)
    return [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
