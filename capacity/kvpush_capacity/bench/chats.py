"""A client's process. It reads a `Chat` a line, sends each as a stream, and writes a line for what it saw."""

import asyncio
import contextlib
import math
import sys
import time

import aiohttp
import msgspec
import uvloop

from kvpush_capacity.bench.protocol import Seen
from kvpush_capacity.goodput import Served
from kvpush_capacity.traces.requests import TracedRequest
from kvpush_capacity.traces.text import messages_for
from kvpush_common.logs import describe_error
from kvpush_common.open_files import allow_most_open_files
from kvpush_common.text import plain_text

MOST_LINE_BYTES = 2**24
LONGEST_SECONDS = 600  # of a request that is not cut off sooner
TAIL_BYTES = 4096
# Each event then counts the tokens so far. Events would be no count, since one may hold several tokens, or none.
OPTIONS = {
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "ignore_eos": True,
    "temperature": 0,  # so that every system computes the same answers, whatever the model's own default
}


class Chat(msgspec.Struct):
    """Its times are by the monotonic clock, which a machine's processes share."""

    id: int
    number: int  # its place in the trace
    traced: TracedRequest
    url: str
    headers: dict[str, str]
    salt: str
    due: float
    cut_at: float | None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Event(msgspec.Struct):
    usage: _Usage | None = None
    error: dict[str, object] | None = None


async def send_chat(http: aiohttp.ClientSession, chat: Chat) -> Seen:
    """It parses only the last events, so that one process can read tens of thousands a second."""
    fields = {"messages": messages_for(chat.traced, chat.number), "max_tokens": chat.traced.answer_tokens}
    body = msgspec.json.encode({**fields, "cache_salt": chat.salt, **OPTIONS})
    headers, late_seconds = chat.headers | {"Content-Type": "application/json"}, time.monotonic() - chat.due
    first_at, last_at, tail, how, is_cut = math.inf, 0.0, b"", "", False
    try:
        async with (
            asyncio.timeout((chat.cut_at or chat.due + LONGEST_SECONDS) - time.monotonic()),
            http.post(f"{chat.url}/v1/chat/completions", data=body, headers=headers) as response,
        ):
            if response.status != 200:
                return Seen(late_seconds=late_seconds, error=f"{response.status}: {plain_text(await response.text())}")
            how = response.headers.get("X-KVPush-Served", "unsplit")
            async for piece in response.content.iter_any():
                if b"data:" in piece:  # and not a keep-alive
                    last_at = time.monotonic()
                    first_at = min(first_at, last_at)
                tail = tail[-TAIL_BYTES:] + piece
    except TimeoutError:
        is_cut, last_at = True, time.monotonic()
    except aiohttp.ClientError as error:
        return Seen(late_seconds=late_seconds, error=plain_text(describe_error(error)))
    last = _last_event(tail)
    if last.error or not last.usage or not (is_cut or b"[DONE]" in tail):
        why = str(last.error.get("message")) if last.error else "" if is_cut else "the stream ended early"
        return Seen(late_seconds=late_seconds, error=why and plain_text(why))
    tpot = (last_at - first_at) / max(1, last.usage.completion_tokens - 1)
    return Seen(Served(first_at - chat.due, tpot, how), last.usage.prompt_tokens, late_seconds)


def _last_event(tail: bytes) -> _Event:
    for line in reversed(tail.splitlines()):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            if (event := msgspec.json.decode(line.removeprefix(b"data:"), type=_Event)).usage or event.error:
                return event
    return _Event()


async def _serve() -> None:
    async def answer(chat: Chat) -> None:
        sys.stdout.buffer.write(msgspec.json.encode((chat.id, await send_chat(http, chat))) + b"\n")
        sys.stdout.buffer.flush()

    lines, tasks = asyncio.StreamReader(MOST_LINE_BYTES), asyncio.TaskGroup()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()) as http,
        tasks,
    ):
        print(flush=True)  # it has started
        async for line in lines:
            tasks.create_task(answer(msgspec.json.decode(line, type=Chat)))


if __name__ == "__main__":
    allow_most_open_files()
    uvloop.run(_serve())
