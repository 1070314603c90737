"""Gives a traced request real text. Equal spans are equal words, so engines and routers find the trace's prefixes."""

import numpy as np

from kvpush_capacity.traces.requests import TracedRequest

# Each is one token in the usual tokenizers. With its space it has four bytes, as a token of English or code about has.
WORDS = """
the and for are but not you all any can had her was one our out day get has him his how man new now old see two way who
boy did its let put say she too use air end far few got low may off own red run set sun top try why yes yet big box car
""".split()  # noqa: SIM905
TEMPLATE_TOKENS = 30  # about what a chat template adds to a lone question
MESSAGE_TOKENS = 5  # and to each further message

_SPACED_WORDS = np.array([f" {word}" for word in WORDS], "S4")


def messages_for(traced: TracedRequest, number: int) -> list[dict[str, str]]:
    """`number` tells the request's own words from those of all others. Roles alternate, as some templates demand."""
    messages: list[tuple[str, list[str]]] = []
    for span in traced.spans:
        last = messages[-1][0] if messages else ""
        role = span.role or last or "user"
        role = (
            "user"
            if (role == "system" and last not in ("", role)) or (role == "assistant" and last in ("", "system"))
            else role
        )
        if role != last:
            messages.append((role, []))
        opens = bool(span.role) and role != last
        messages[-1][1].append(_words((0, span.id % 2**64), span.tokens - MESSAGE_TOKENS * opens))
    own = traced.prompt_tokens - TEMPLATE_TOKENS - sum(span.tokens for span in traced.spans)
    if not messages or messages[-1][0] != "user":
        messages.append(("user", []))
    messages[-1][1].append(_words((1, number), max(0 if messages[-1][1] else 1, own)))
    return [{"role": role, "content": "".join(parts).lstrip()} for role, parts in messages]


def prompt_for(traced: TracedRequest, number: int) -> str:
    """Returns the text of a request that is one question."""
    (message,) = messages_for(traced, number)
    return message["content"]


def _words(seed: tuple[int, int], count: int) -> str:
    return _SPACED_WORDS[np.random.default_rng(seed).integers(len(WORDS), size=count)].tobytes().decode()
