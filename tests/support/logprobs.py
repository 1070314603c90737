"""Asks the tiny models for streamed answers with logprobs, and compares them."""

import math
import random
from dataclasses import dataclass

from kvpush_lab import client

TOLERANCE = 1e-3
_chance = random.Random(2)


@dataclass
class Answer:
    words: list
    logprobs: list
    served: str | None


def tiny_prompt(tokens):
    return _chance.choices(range(100, 1000), k=tokens)


def ask(url, prompt, max_tokens=6, **more):
    """`prompt` is token ids for a completion, or the parts of one chat message."""
    body = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True, **more}
    is_chat = isinstance(prompt[0], dict)
    if is_chat:
        route, body = "chat/completions", body | {"messages": [{"role": "user", "content": prompt}], "logprobs": True}
    else:
        route, body = "completions", body | {"prompt": prompt, "logprobs": 0}
    with client.request(f"{url}/v1/{route}", body) as response:
        chunks = [logprobs for event in client.events(response) if (logprobs := event["choices"][0].get("logprobs"))]
    if is_chat:
        pairs = [(token["token"], token["logprob"]) for chunk in chunks for token in chunk["content"]]
    else:
        pairs = [pair for chunk in chunks for pair in zip(chunk["tokens"], chunk["token_logprobs"], strict=True)]
    assert len(pairs) == max_tokens
    return Answer([word.strip() for word, _ in pairs], [each for _, each in pairs], response.headers["X-KVPush-Served"])


def ask_unsplit(engine_url, prompt, max_tokens=6, **more):
    """With a salt of its own, so that it neither reads nor fills the cache that split requests use."""
    return ask(engine_url, prompt, max_tokens, cache_salt=f"{_chance.random()}", **more)


def are_equal(one, other):
    pairs = zip(one.logprobs, other.logprobs, strict=True)
    return one.words == other.words and all(math.isclose(a, b, abs_tol=TOLERANCE) for a, b in pairs)
