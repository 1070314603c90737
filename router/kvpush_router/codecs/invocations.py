"""The codec of SageMaker's /invocations, which takes the body of either a chat or a completion."""

from kvpush_router.codecs.base import Prompt
from kvpush_router.codecs.body import Body
from kvpush_router.codecs.chat import ChatCodec
from kvpush_router.codecs.completions import CompletionsCodec


class InvocationsCodec(ChatCodec, CompletionsCodec):
    def read_prompt(self, body: Body) -> Prompt:
        """With both fields, vLLM takes the messages only if they are valid. So the longer prompt is expected."""
        chat, completion = ChatCodec.read_prompt(self, body), CompletionsCodec.read_prompt(self, body)
        if body.has("messages") and body.has("prompt"):
            return Prompt(chat.parts, max(chat.tokens, completion.tokens), count=completion.count, is_one=False)
        return chat if body.has("messages") else completion
