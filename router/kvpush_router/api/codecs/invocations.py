"""The codec of SageMaker's /invocations, which takes the body of either a chat or a completion."""

from kvpush_router.api.body import Body
from kvpush_router.api.codecs.base import Prompt
from kvpush_router.api.codecs.chat import ChatCodec
from kvpush_router.api.codecs.completions import CompletionsCodec


class InvocationsCodec(ChatCodec, CompletionsCodec):
    def read_prompt(self, body: Body) -> Prompt:
        return (ChatCodec if body.has("messages") else CompletionsCodec).read_prompt(self, body)
