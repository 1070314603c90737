"""The base of every part of the resource, and the string formats that they share."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel


class Part(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        validate_by_name=True,
    )

    def explicit(self, *leave_out: str) -> dict[str, Any]:
        """Returns only the fields that differ from their defaults, so that a new field changes no hash or manifest."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude=set(leave_out))


class OpenPart(Part):
    """Takes any field. Those that it names are the ones that a rule has to see."""

    model_config = ConfigDict(extra="allow")


DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
DNS_NAME = rf"{DNS_LABEL}(\.{DNS_LABEL})*"
QUANTITY = r"^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$"

Int = Annotated[int, Field(strict=True)]
Bool = Annotated[bool, Field(strict=True)]
ObjectName = Annotated[str, Field(max_length=253, pattern=f"^{DNS_NAME}$")]
LabelValue = Annotated[str, Field(max_length=63, pattern=r"^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$")]
Quantity = Int | Annotated[str, Field(max_length=32, pattern=QUANTITY)]
Strings = Annotated[dict[str, str], Field(max_length=128)]
FreeForm = dict[str, Any]

_UNITS: dict[str, Decimal | int] = {"m": Decimal("0.001"), "k": 1000}
_UNITS |= {
    f"{letter}{binary}": base**n for n, letter in enumerate("KMGTPE", 1) for binary, base in (("", 1000), ("i", 1024))
}


def to_bytes(quantity: int | str) -> int:
    """Reads a Quantity. One with an absurd exponent gives a number that is merely too large."""
    number, exponent, unit = re.findall(r"^(-?[0-9.]+)(?:[eE]([0-9]+))?(.*)", str(quantity))[0]
    return int(Decimal(number) * 10 ** min(int(exponent or 0), 64) * _UNITS.get(unit, 1))
