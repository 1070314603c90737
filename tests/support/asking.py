import json
import random

from kvpush_lab import client

_prompts = random.Random(1)


def fresh_prompt(tokens):
    """Token ids that no engine has cached."""
    return _prompts.choices(range(1000, 40000), k=tokens)


def complete(url, prompt, max_tokens=8, **more):
    """The greedy text, and how it was served."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, **more}
    with client.request(f"{url}/v1/completions", body) as response:
        chunks = list(client.events(response)) if more.get("stream") else [json.load(response)]
        return "".join(chunk["choices"][0]["text"] for chunk in chunks), response.headers["X-KVPush-Served"]


def unsplit(engine_url, prompt, max_tokens=8):
    """With a salt of its own, so that it neither reads nor fills the cache that split requests use."""
    return complete(engine_url, prompt, max_tokens, cache_salt=f"{_prompts.random()}")[0]


def computed_tokens(engine_url):
    return client.Scrape(engine_url).total("vllm:prompt_tokens_by_source_total", source="local_compute")


def pushes(prefill_url, **labels):
    return client.Scrape(prefill_url).total("kvpush_push_seconds_count", **labels)


def early_tokens(prefill_url):
    return client.Scrape(prefill_url).total("kvpush_early_push_tokens_total")


def first_tokens(decode_url):
    return client.Scrape(decode_url).total("kvpush_first_tokens_from_prefill_total")


def preemptions(engine_url):
    return client.Scrape(engine_url).total("vllm:num_preemptions_total")


def identity(engine):
    return client.request_json(f"{engine.url}/kvpush/identity")


def kv_use(engine_url):
    return client.Scrape(engine_url).total("vllm:kv_cache_usage_perc")


def quarantined(engine_url):
    return client.Scrape(engine_url).total("kvpush_quarantined_blocks")


def outcomes(engine_url, outcome):
    return client.Scrape(engine_url).total("kvpush_handoffs_total", outcome=outcome)


def moved_tokens(engine_url):
    return client.Scrape(engine_url).total("kvpush_moved_tokens_total")
