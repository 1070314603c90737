"""The requests of the chaos scenario: all four APIs, streamed and whole, short and long, sessions, and flaws."""

import random

from kvpush_lab.scenarios.apis import Api, Json
from kvpush_lab.scenarios.load import Exchange

# Each of these words is one token.
WORDS = """
about after again always animal answer before begin between change country different earth enough every example
family father follow found great house large learn letter little mother never number other people picture place
plant point right school should small sound still study thing think three through water where which world write
""".split()  # noqa: SIM905
NEW_WORDS = (1, 40, 150, 300, 300, 600, 1100, 2000)
SHARED_WORDS = (0, 0, 70, 200, 640)  # so that cached and pushed blocks mix
SPLITTABLE_WORDS = 300  # with this many new ones, a request is well over the router's default threshold
LONG_ANSWER_TOKENS = 200  # which outlasts the scenario's drain timeout
SESSIONS, SESSION_SHARE, TURNS = 6, 0.3, 8
TURN_WORDS = (5, 40, 40, 300)
MALFORMED_SHARE, LONG_ANSWER_SHARE, STREAMED_SHARE = 0.05, 0.06, 0.7
FLAWS: list[Json] = [
    {"temperature": -1},
    {"model": "another"},
    {"max_tokens": 10**6},
    # vLLM answers this one with a 500.
    {"tools": [{"type": "function"}], "tool_choice": {"type": "function", "function": {"name": "f"}}},
]


class ChaosLoad:
    def __init__(self, seed: int = 1) -> None:
        self.sent: list[Exchange] = []
        self.splittable: list[Exchange] = []
        self._chance = random.Random(seed)
        self._prefixes = [self._words(count) for count in SHARED_WORDS]
        self._sessions: list[list[Json]] = [[] for _ in range(SESSIONS)]  # the messages of each so far

    def next_request(self) -> Exchange:
        chance = self._chance
        new_words, is_streamed = chance.choice(NEW_WORDS), chance.random() < STREAMED_SHARE
        prompt = chance.choice(self._prefixes) + self._words(new_words)
        tokens = LONG_ANSWER_TOKENS if chance.random() < LONG_ANSWER_SHARE else chance.randint(2, 24)
        if chance.random() < MALFORMED_SHARE:
            exchange = Exchange(prompt, tokens, Api.CHAT, is_streamed, chance.choice(FLAWS))
        elif chance.random() < SESSION_SHARE:
            exchange = Exchange("", tokens, Api.CHAT, is_streamed, fields={"messages": self.next_turn()})
        else:
            exchange = Exchange(prompt, tokens, chance.choice(list(Api)), is_streamed)
            self.splittable += [exchange] if new_words >= SPLITTABLE_WORDS else []
        self.sent.append(exchange)
        return exchange

    def next_streamed_chat(self) -> Exchange:
        """A well-formed request that is long enough to split. Some answers are long, so that a fault finds a stream."""
        prompt = self._chance.choice(self._prefixes) + self._words(self._chance.choice((SPLITTABLE_WORDS, 1100, 2000)))
        return Exchange(prompt, self._chance.choice((4, 16, 32, LONG_ANSWER_TOKENS)), Api.CHAT)

    def next_turn(self) -> list[Json]:
        """The answers in a session's history are made up, so that a turn need not wait for the one before it."""
        messages = self._chance.choice(self._sessions)
        if len(messages) > 2 * TURNS:
            messages.clear()
        if messages:
            messages.append({"role": "assistant", "content": self._words(10)})
        words = self._chance.choice(TURN_WORDS) if messages else NEW_WORDS[-2]
        messages.append({"role": "user", "content": self._words(words)})
        return list(messages)

    def _words(self, count: int) -> str:
        return "".join(f" {word}" for word in self._chance.choices(WORDS, k=count))
