"""Checks at start-up that vLLM's objects match the protocols that describe them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

from kvpush_connector.compatibility import UnknownVllm, check_vllm_version


@contextmanager
def importing_vllm() -> Iterator[None]:
    check_vllm_version()
    try:
        yield
    except ImportError as error:
        raise UnknownVllm(f"this vLLM is not as expected: {error.msg}") from error


def require(subject: object, protocol: type) -> None:
    """The subject must have each of the protocol's attributes, and each method must start with the same parameters.

    For a class with no instance yet, an attribute counts if it is a field, or if the constructor names it.
    """
    owner = subject if isinstance(subject, type) else type(subject)
    promised: set[str] = set()
    if isinstance(subject, type):
        code = getattr(inspect.getattr_static(subject, "__init__"), "__code__", None)
        promised = {*inspect.get_annotations(subject), *(code.co_names if code else ())}
    methods = {name: each for name, each in vars(protocol).items() if inspect.isfunction(each) and name[:2] != "__"}
    for name in (*inspect.get_annotations(protocol), *methods):
        if name not in promised and not hasattr(subject, name):
            raise UnknownVllm(f"this vLLM's {owner.__name__} lacks {name}")
    for name, method in methods.items():
        expected = _parameters(method)
        if _parameters(getattr(subject, name))[: len(expected)] != expected:
            raise UnknownVllm(f"this vLLM's {owner.__name__} has another {name}")


def _parameters(function: object) -> list[str]:
    assert callable(function)
    return [name for name in inspect.signature(function).parameters if name != "self"]
