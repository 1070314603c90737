"""The base of every part of the resource, and the string formats that they share."""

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
LABEL_VALUE = r"^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$"
QUANTITY = r"^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$"

Int = Annotated[int, Field(strict=True)]
Bool = Annotated[bool, Field(strict=True)]
ObjectName = Annotated[str, Field(max_length=253, pattern=f"^{DNS_NAME}$")]
LabelValue = Annotated[str, Field(max_length=63, pattern=LABEL_VALUE)]
Quantity = Int | Annotated[str, Field(max_length=32, pattern=QUANTITY)]
Strings = Annotated[dict[str, str], Field(max_length=128)]
FreeForm = dict[str, Any]
