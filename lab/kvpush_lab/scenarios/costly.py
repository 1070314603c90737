"""The valid requests that cost an engine the most for their size, and the tokens that each must be charged."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import aiohttp

from kvpush_connector import journal
from kvpush_lab import client
from kvpush_lab.errors import LabError
from kvpush_lab.scenarios.apis import Api, Json
from kvpush_lab.scenarios.load import random_tokens

LONGEST_SECONDS = 300
JOURNAL_STEPS = 400
WORD = 1000  # the token of a whole word, which makes one event
ONE_TOKEN: Json = {"max_tokens": 1, "temperature": 1}

# For each kind, its usual size, and the body of a request of any size. The stop list is at vLLM's limit at ten times.
KINDS: Mapping[str, tuple[int, Callable[[int, random.Random], Json]]] = {
    "n": (512, lambda size, chance: ONE_TOKEN | {"prompt": "hi", "n": size}),
    "prompts": (102, lambda size, chance: ONE_TOKEN | {"prompt": [random_tokens(chance, 4) for _ in range(size)]}),
    "stops": (
        12,
        lambda size, chance: (
            ONE_TOKEN
            | {"prompt": random_tokens(chance, 600), "stop_token_ids": random_tokens(chance, size)}
            | {"stop": [f"{number}" + "a" * 100 * size for number in range(4)]}
        ),
    ),
}


@dataclass
class Sent:
    status: int
    seconds: float
    tokens: int = 0  # of a stream that was left: its prompts', and those that its client had read


async def send_whole(session: aiohttp.ClientSession, url: str, body: Json, api: Api = Api.COMPLETIONS) -> Sent:
    began = time.monotonic()
    async with asyncio.timeout(LONGEST_SECONDS), session.post(url + api, json=body) as response:
        await response.read()
    return Sent(response.status, time.monotonic() - began)


async def send_and_leave(session: aiohttp.ClientSession, url: str, body: Json, after_tokens: int) -> Sent:
    """Hangs up once it has read that many tokens of a stream. Its prompts must be token ids."""
    began, read = time.monotonic(), 0
    prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
    body = body | {"stream": True, "return_token_ids": True, "ignore_eos": True}
    async with asyncio.timeout(LONGEST_SECONDS), session.post(url + Api.COMPLETIONS, json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                read += sum(len(each.get("token_ids") or ()) for each in json.loads(line[6:]).get("choices", ()))
            if read >= after_tokens:
                break
        response.close()
    return Sent(response.status, time.monotonic() - began, sum(map(len, prompts)) + read)


def time_resume(engine_url: str, steps: int) -> float:
    """Returns the seconds that an engine takes to go on with a stream whose journal has that many steps."""

    def first_new_step(**transfer: object) -> list[object]:
        body = {"prompt": [steps], "max_tokens": steps + 9, "ignore_eos": True, "stream": True}
        watch = {journal.WATCH_HEADER: journal.Watch.JOURNAL.value}
        start = (journal.MARK_START + journal.STEP).lstrip()
        with client.request(
            engine_url + Api.COMPLETIONS, body | {"kv_transfer_params": transfer}, headers=watch
        ) as lines:
            for line in lines:
                if line.startswith(start):
                    return list(json.loads(line.removeprefix(start)))
        raise LabError("the engine did not resume the stream")

    opening, began = first_new_step(), time.monotonic()
    first_new_step(journal=[opening, *[[[WORD], 1]] * (steps - 1)])
    return time.monotonic() - began


def left_early(chance: random.Random) -> list[tuple[Json, int]]:
    """Streams whose events say little about their tokens, each with the tokens after which its client leaves."""
    long: Json = {"max_tokens": 2000, "temperature": 1}
    return [
        (long | {"prompt": random_tokens(chance, 20), "stream_interval": 100}, 201),
        (long | {"prompt": random_tokens(chance, 500), "n": 2}, 200),
        (long | {"prompt": [random_tokens(chance, 1000) for _ in range(29)], "max_tokens": 8}, 8),
    ]
