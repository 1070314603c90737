"""The codecs of OpenAI's /v1/models and /v1/models/{model}. vLLM lacks the second, so that picks from the list."""

from collections.abc import Mapping
from typing import ClassVar

from kvpush_router.codecs.base import Codec
from kvpush_router.codecs.raw_json import as_array, as_object, as_string
from kvpush_router.errors import BadRequest


class ModelsCodec(Codec):
    lists_models: ClassVar = True


class ModelCodec(ModelsCodec):
    def select(self, answer: bytes, path_parameters: Mapping[str, str]) -> bytes:
        for model in as_array((as_object(answer) or {}).get("data")) or ():
            if as_string((as_object(model) or {}).get("id")) == path_parameters["model"]:
                return bytes(model)
        raise BadRequest("That model does not exist. /v1/models lists those that do.", 404)
