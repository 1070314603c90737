"""The codec of OpenAI's /v1/models/{model}. vLLM lacks that route, so the model is picked from an engine's list."""

from collections.abc import Mapping

from kvpush_router.api.codecs.base import Codec
from kvpush_router.api.raw_json import as_array, as_object, as_string
from kvpush_router.errors import BadRequest


class ModelCodec(Codec):
    def select(self, answer: bytes, path_parameters: Mapping[str, str]) -> bytes:
        for model in as_array((as_object(answer) or {}).get("data")) or ():
            if as_string((as_object(model) or {}).get("id")) == path_parameters["model"]:
                return bytes(model)
        raise BadRequest("That model does not exist. /v1/models lists those that do.", 404)
