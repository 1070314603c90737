"""Streamed chats that are slow, and not stalled: 32k tokens over a link that needs 30 s, and prefill steps of 10 s."""

import json
import random
import time
from dataclasses import dataclass

from kvpush_connector.contract import Role
from kvpush_lab import client, deploy
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import Model
from kvpush_lab.progress import step
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.stage import deployed
from kvpush_lab.scenarios.verdict import Verdict

LONG_TOKENS, MEGABITS = 32_768, 17  # 64 MiB of KV, which takes 32 s
STEP_TOKENS, TOKEN_MS = 2048, 5  # the model's chunk, which takes 10.2 s


@dataclass(frozen=True)
class Chat:
    text: str
    served: str | None
    prompt_tokens: int
    seconds: float


def long_prompt(kubectl: Kubectl) -> Verdict:
    with deployed(kubectl, deploy.always_split(deploy.lab_resource("slow-link", Model.PACED_LONG))) as url:
        (prefill, prefill_url), (decode, _) = (deploy.pod_urls(kubectl, "slow-link", role).popitem() for role in Role)
        slowed = Pod.find(kubectl, prefill).slowed(Pod.find(kubectl, decode), MEGABITS)
        with step(f"Send {LONG_TOKENS} tokens over {MEGABITS} Mbit/s"), slowed:
            long = _chat(url, LONG_TOKENS)
        long_is_right = long.text == _chat(prefill_url, LONG_TOKENS, cache_salt="unsplit").text

    pace = f"--hf-overrides={json.dumps({'pace_token_ms': TOKEN_MS})}"
    with deployed(kubectl, deploy.always_split(deploy.lab_resource("slow-step", Model.PACED_LONG, [pace]))) as url:
        _, prefill_url = deploy.pod_urls(kubectl, "slow-step", Role.PREFILL).popitem()
        with step("Send a prompt of two 10 s steps"):
            slow = _chat(url, 2 * STEP_TOKENS)
        slow_is_right = slow.text == _chat(prefill_url, 2 * STEP_TOKENS, cache_salt="unsplit").text

    figures: dict[str, object] = {
        "long_prompt_tokens": long.prompt_tokens,
        "long_prompt_seconds": round(long.seconds, 1),
        "slow_steps_seconds": round(slow.seconds, 1),
        "served_split": [long.served, slow.served].count("split"),
        "wrong_answers": [long_is_right, slow_is_right].count(False),
    }
    slow_enough = {"long_prompt_seconds": (">=", 30), "slow_steps_seconds": (">=", 20)}
    right = {"long_prompt_tokens": (">=", LONG_TOKENS), "served_split": ("==", 2), "wrong_answers": ("==", 0)}
    return Verdict(figures, slow_enough | right)


def _chat(url: str, tokens: int, **more: object) -> Chat:
    digits = "".join(random.Random(1).choices("0123456789", k=tokens))  # each is a token
    body = {"messages": [{"role": "user", "content": digits}], "max_tokens": 16, "temperature": 0, "stream": True}
    body |= {"stream_options": {"include_usage": True}, **more}
    began = time.monotonic()
    with client.request(f"{url}/v1/chat/completions", body, timeout=300) as response:
        events = list(client.events(response))
    text = "".join(choice["delta"].get("content") or "" for event in events for choice in event.get("choices", ()))
    prompt_tokens = (events[-1].get("usage") or {}).get("prompt_tokens", 0)
    return Chat(text, response.headers["X-KVPush-Served"], prompt_tokens, time.monotonic() - began)
