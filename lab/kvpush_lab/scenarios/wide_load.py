"""The requests of the wide scenario, and the check of their answers. They are streamed chats with a tiny model."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvpush_connector.contract import Connector, Role
from kvpush_lab import client
from kvpush_lab.engines import Model
from kvpush_lab.progress import step
from kvpush_lab.scenarios.apis import Api
from kvpush_lab.scenarios.load import Exchange
from kvpush_lab.stack import process_stack

LONG_ANSWER_TOKENS = 120
REPEATED_SHARE = 0.5
# Two tokens whose logprobs are this close are a tie, which another order of additions may break the other way.
TIE = 1e-4


class WideLoad:
    """Half of the requests repeat one prompt. Prefix affinity alone would send all of those to one endpoint."""

    def __init__(self) -> None:
        self.sent: list[Exchange] = []
        self._chance = random.Random(1)
        self.repeated = self._words(400)

    def next_request(self) -> Exchange:
        chance = self._chance
        prompt = self.repeated if chance.random() < REPEATED_SHARE else self._words(chance.randint(300, 880))
        tokens = chance.choice((4, 16, 16, 32, 32, LONG_ANSWER_TOKENS))
        self.sent.append(Exchange(prompt, tokens, Api.CHAT, fields={"ignore_eos": True, "return_token_ids": True}))
        return self.sent[-1]

    def _words(self, count: int) -> str:
        return " ".join(f"w{self._chance.randrange(100, 1000)}" for _ in range(count))


def compare_with_one_rank(model: Model, exchanges: Sequence[Exchange]) -> list[float]:
    """For each answer that differs from an unsplit engine's, returns how far its first odd token is from the best."""
    answered = [exchange for exchange in exchanges if exchange.answer.tokens]
    distinct = {(str(each.prompt), tuple(each.answer.tokens)): each for each in answered}
    with step(f"Check {len(answered)} answers against an unsplit engine of one rank"), process_stack() as stack:
        engine = stack.start_engine(Role.DECODE, model, Connector.NIXL_PULL)
        stack.wait_for_engines()
        with ThreadPoolExecutor(8) as pool:
            gaps = dict(zip(distinct, pool.map(partial(_gap, engine.url), distinct.values()), strict=True))
    return [gap for each in answered if (gap := gaps[str(each.prompt), tuple(each.answer.tokens)]) is not None]


def _gap(url: str, exchange: Exchange) -> float | None:
    asked = {"logprobs": True, "top_logprobs": 2, "return_tokens_as_token_ids": True}
    body = exchange.api.body(exchange.prompt, exchange.max_tokens, is_streamed=False) | exchange.fields | asked
    expected = client.request_json(url + exchange.api, body)["choices"][0]["logprobs"]["content"]
    for token, position in zip(exchange.answer.tokens, expected, strict=False):
        if position["token"] != (name := f"token_id:{token}"):
            likeliest = {each["token"]: each["logprob"] for each in position["top_logprobs"]}
            return float(position["logprob"] - likeliest.get(name, float("-inf")))
    return None
