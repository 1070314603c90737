"""Asks an engine for an answer, alone or as one of a pair."""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Self, TypeVar

import aiohttp
import msgspec

from kvpush_common.text import plain_text
from kvpush_common.verify.comparison import LIKELIEST, Answer
from kvpush_connector.contract import IDENTITY_ROUTE, RELEASE_ROUTE, Connector, Identity
from kvpush_connector.transfer_params import TransferParams

ANSWER_TOKENS = 4
MOST_BYTES = 2**22  # of an answer. The operator calls engines whose images are a tenant's own
CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=10)

T = TypeVar("T")
NOT_EMPTY = msgspec.Meta(min_length=1)


class EngineFailed(Exception):
    pass


class Logprobs(msgspec.Struct):
    tokens: Annotated[list[str], NOT_EMPTY]
    top_logprobs: Annotated[list[Annotated[dict[str, float], NOT_EMPTY]], NOT_EMPTY]


class Choice(msgspec.Struct):
    logprobs: Logprobs


class Completion(msgspec.Struct):
    choices: Annotated[list[Choice], NOT_EMPTY]


class Prefilled(msgspec.Struct):
    kv_transfer_params: dict[str, object] | None = None


class Model(msgspec.Struct):
    max_model_len: int | None = None


class Models(msgspec.Struct):
    data: Annotated[list[Model], NOT_EMPTY]


@dataclass(frozen=True)
class Client:
    name: str
    url: str
    session: aiohttp.ClientSession
    credentials: Mapping[str, str] = field(default_factory=dict, repr=False)

    async def call(self, path: str, body: object = None, request_id: str = "") -> bytes:
        """Sends a GET, or a POST if there is a body. Only a completion, which has an id, gets the long timeout."""
        method, content = "GET" if body is None else "POST", bytearray()
        headers = {**self.credentials, **({"X-Request-Id": request_id} if request_id else {})}
        timeout, url = self.session.timeout if request_id else CONTROL_TIMEOUT, self.url + path
        try:
            async with self.session.request(
                method, url, json=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                async for piece in response.content.iter_any():
                    content += piece
                    if len(content) > MOST_BYTES:
                        raise EngineFailed(f"{self.name} answered {path} with over {MOST_BYTES:,} bytes.")
        except TimeoutError:
            raise EngineFailed(f"{self.name} gave no answer to {path} in {timeout.total:g} s.") from None
        except aiohttp.ClientError as error:
            raise EngineFailed(f"{self.name} cannot be reached: {plain_text(str(error))}") from error
        if (response.status, path) == (404, IDENTITY_ROUTE):
            raise EngineFailed(f"{self.name} has no {path}, so it is not an engine that kvpush's launcher started.")
        if response.status != 200:
            said = plain_text(content.decode(errors="replace"))
            raise EngineFailed(f"{self.name} answered {path} with {response.status}: {said}")
        return bytes(content)

    async def read(self, kind: type[T], path: str, body: object = None, request_id: str = "") -> T:
        try:
            return msgspec.json.decode(await self.call(path, body, request_id), type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise EngineFailed(f"{self.name} answered {path} with something unexpected: {error}.") from error


@dataclass(frozen=True)
class Engine:
    client: Client
    identity: Identity
    max_tokens: int | None  # in a prompt and its answer together

    @classmethod
    async def identify(cls, client: Client) -> Self:
        identity = await client.read(Identity, IDENTITY_ROUTE)
        return cls(client, identity, (await client.read(Models, "/v1/models")).data[0].max_model_len)

    async def answer(self, prompt: Sequence[int], salt: str, request_id: str = "", **more: object) -> Answer:
        asked = {"max_tokens": ANSWER_TOKENS, "logprobs": LIKELIEST, "return_tokens_as_token_ids": True}
        body = _body(prompt, salt) | asked | more
        completion = await self.client.read(Completion, "/v1/completions", body, request_id or new_id())
        tokens, likeliest = completion.choices[0].logprobs.tokens, completion.choices[0].logprobs.top_logprobs
        if not len(tokens) == len(likeliest) == ANSWER_TOKENS:
            raise EngineFailed(f"{self.client.name} gave {len(tokens)} of the {ANSWER_TOKENS} tokens asked for.")
        return Answer(tokens, likeliest)

    async def prefill(self, prompt: Sequence[int], handoff: str) -> dict[str, object]:
        params = TransferParams.for_prefill(handoff).as_dict()
        body = _body(prompt, handoff) | {"max_tokens": 1, "kv_transfer_params": params}
        prefilled = await self.client.read(Prefilled, "/v1/completions", body, handoff)
        if not prefilled.kv_transfer_params:
            raise EngineFailed(f"{self.client.name} gave up the handoff. Its log has the cause.")
        return prefilled.kv_transfer_params


def new_id() -> str:
    return f"verify-{secrets.token_hex(12)}"


async def split_answer(prefill: Engine, decode: Engine, prompt: Sequence[int]) -> Answer:
    """Sends both legs as a router would. With KVPush they leave together, so KV is pushed while prefill runs."""
    handoff, source = new_id(), prefill.identity
    if source.connector is not Connector.KV_PUSH:
        params = await prefill.prefill(prompt, handoff) | TransferParams.after_prefill(handoff).as_dict()
        return await decode.answer(prompt, handoff, handoff, kv_transfer_params=params)
    params = TransferParams.pushed_from(source).for_decode(handoff).as_dict()
    try:
        async with asyncio.TaskGroup() as legs:
            legs.create_task(prefill.prefill(prompt, handoff))
            answer = legs.create_task(decode.answer(prompt, handoff, handoff, kv_transfer_params=params))
    except ExceptionGroup as failures:
        with contextlib.suppress(EngineFailed):  # its lease then frees the blocks
            await prefill.client.call(RELEASE_ROUTE + handoff, {})
        raise failures.exceptions[0] from None
    return answer.result()


def _body(prompt: Sequence[int], salt: str) -> dict[str, object]:
    return {"prompt": prompt, "cache_salt": salt, "temperature": 0, "ignore_eos": True}
