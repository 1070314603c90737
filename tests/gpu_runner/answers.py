"""Asks for streamed chat answers, and compares them as closely as the engines' arithmetic allows."""

import random
import uuid

from kvpush_common.verify.comparison import Answer, distance
from kvpush_lab import client
from kvpush_lab.gpu.engines import Case
from kvpush_lab.gpu.machine import Device

TEMPLATE_TOKENS = 2
LIKELIEST = 5


def question(tokens):
    """A message that makes a prompt of this many tokens. Prompts of different lengths share no block."""
    return " ".join(
        f"w{token}" for token in random.Random(tokens).choices(range(100, 1000), k=tokens - TEMPLATE_TOKENS)
    )


def tolerance(model):
    """How far two log probabilities may differ. With fp8, a difference in the last bit can round a key another way."""
    if model.case is Case.FP8:
        return 0.3 if model.device is Device.CUDA else 0.05  # a GPU's kernels round the queries to fp8 too
    return 0.05 if model.dtype == "float16" else 0.001


def ask(url, text, max_tokens, has_logprobs=True, salt=None, **more):
    """Returns the greedy answer, and how it was served. Each request has a salt of its own, so no cache helps it."""
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True, "return_token_ids": True, "cache_salt": salt or uuid.uuid4().hex}
    if has_logprobs:
        body |= {"logprobs": True, "top_logprobs": LIKELIEST, "return_tokens_as_token_ids": True}
    with client.request(f"{url}/v1/chat/completions", body | more) as response:
        events = list(client.events(response))
    assert all("choices" in event for event in events), events[-1]
    choices = [event["choices"][0] for event in events]
    tokens = [f"token_id:{token}" for choice in choices for token in choice.get("token_ids") or ()]
    places = [place for choice in choices if choice.get("logprobs") for place in choice["logprobs"]["content"]]
    likeliest = [{each["token"]: each["logprob"] for each in place["top_logprobs"]} for place in places]
    assert (len(tokens), len(likeliest)) == (max_tokens, max_tokens if has_logprobs else 0)
    return Answer(tokens, likeliest), response.headers["X-KVPush-Served"]


def ask_split(router, text, max_tokens, **more):
    answer, served = ask(router.url, text, max_tokens, **more)
    assert served == "split"
    return answer


def ask_unsplit(engine, text, max_tokens):
    return ask(engine.url, text, max_tokens)[0]


def difference(answer, expected):
    """The largest difference in a log probability, or the lead of the expected token where the answers part, if larger.

    So answers may part only at a tie within the tolerance. After that they answer different prompts.
    """
    worst = distance(answer, expected)
    for token, wanted, likeliest in zip(answer.tokens, expected.tokens, expected.likeliest, strict=True):
        if token != wanted:
            return max(worst, likeliest[wanted] - likeliest.get(token, -float("inf")))
    return worst
