"""Kubernetes' quantities."""

import pytest
from kubernetes.utils.quantity import parse_quantity as official

from kvpush_common.quantity import parse_quantity, whole_number

SUFFIXES = ["", *"numkMGTPE", *(f"{letter}i" for letter in "KMGTPE"), "e3", "E3", "e+2", "e-3"]


@pytest.mark.parametrize("number", ["0", "3", "+1.5", "-2", ".25", "7."])
def test_it_agrees_with_the_official_client(number):
    for text in (number + suffix for suffix in SUFFIXES):
        assert float(parse_quantity(text)) == pytest.approx(float(official(text)), rel=1e-12, abs=0)


def test_an_absurd_exponent_is_merely_too_large_or_too_small():
    assert whole_number("1e" + "9" * 30) > 2**63
    assert 0 < parse_quantity("1e-" + "9" * 30) < 1e-18


@pytest.mark.parametrize("text", ["", "NaN", "1_0", "1K", "1ki", "1 Gi", "1e3Gi"])
def test_what_kubernetes_refuses_is_refused(text):
    with pytest.raises(ValueError, match="is not a quantity"):
        parse_quantity(text)
