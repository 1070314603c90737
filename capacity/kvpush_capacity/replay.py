"""Sends each request of a trace when it is due."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from kvpush_capacity.traces.requests import Trace, TracedRequest, Turns, by_session

Send = Callable[[int, TracedRequest, float], Awaitable[object]]  # takes its place, and the time at which it was due


async def send_when_due(trace: Trace, send: Send, began: float) -> None:
    """Times are by the monotonic clock. No request waits for another, except for the turn before it in its session."""

    async def play(turns: Turns) -> None:
        for number, traced in turns:
            due = began + traced.at if traced.pause is None else max(began + traced.at, time.monotonic() + traced.pause)
            await asyncio.sleep(due - time.monotonic())
            await send(number, traced, due)

    async with asyncio.TaskGroup() as sessions:
        for turns in by_session(trace):
            await asyncio.sleep(began + turns[0][1].at - time.monotonic())
            sessions.create_task(play(turns))
