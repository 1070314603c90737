"""Parses bodies without stalling the router's streams.

The JSON parser holds Python's lock for as long as it runs, so a thread would not help. A body that could take long goes
to `parser_process`. The others are parsed here, and take turns with everything else.
"""

import asyncio
import contextlib
import logging
import pickle
import sys
from functools import partial

from kvpush_common.logs import describe_error
from kvpush_router.codecs.base import Codec
from kvpush_router.codecs.envelope import Envelope
from kvpush_router.codecs.json_size import measure
from kvpush_router.codecs.parsing import Pieces, Summary, encode_fields, parse_body
from kvpush_router.errors import BadRequest, Unservable
from kvpush_router.http.limits import parser_process
from kvpush_router.http.limits.loop_budget import LoopBudget
from kvpush_router.http.limits.parser_process import LENGTH, Job, Result, pack
from kvpush_router.http.limits.upload import LARGE_BYTES, PIECE_BYTES

log = logging.getLogger(__name__)

MOST_VALUES_HERE = 10_000  # which take about 20 ms at worst


class Parser:
    def __init__(self, loop_budget: LoopBudget) -> None:
        self._loop_budget = loop_budget
        self._elsewhere = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None  # started when it is first needed

    async def parse(self, codec: Codec, pieces: Pieces, envelope: Envelope) -> tuple[Summary, Pieces]:
        """Is `parsing.parse_body`. It empties `pieces` as it goes, so that the body is never held twice."""
        size, parse_here = sum(map(len, pieces)), partial(_parse_if_quick, codec, pieces, envelope)
        if size <= LARGE_BYTES and (parsed := await self._loop_budget.run(parse_here)):
            return parsed
        async with self._elsewhere:
            exchange = asyncio.create_task(self._parse_elsewhere(Job(codec, envelope, size), pieces))
            try:
                return await asyncio.shield(exchange)
            except asyncio.CancelledError:
                # The client has left. The exchange goes on, since to break it off would cost the next one a restart.
                await asyncio.gather(exchange, return_exceptions=True)
                raise

    async def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

    async def _parse_elsewhere(self, job: Job, pieces: Pieces) -> tuple[Summary, Pieces]:
        try:
            return await self._exchange(job, pieces)
        except (OSError, RuntimeError, asyncio.IncompleteReadError) as error:
            log.error("the parser's process failed", extra={"error": describe_error(error)})
            await self.close()
            raise Unservable("The router could not read this request. Try again shortly.") from error
        except asyncio.CancelledError:
            await self.close()  # it is in the middle of a message
            raise

    async def _exchange(self, job: Job, pieces: Pieces) -> tuple[Summary, Pieces]:
        if self._process is None or self._process.returncode is not None:
            self._process = await _start_process()
        jobs, results = self._process.stdin, self._process.stdout
        assert jobs and results
        jobs.write(pack(job))
        while pieces:
            jobs.write(pieces.pop(0))
            await jobs.drain()
        result: Result = pickle.loads(await results.readexactly(*LENGTH.unpack(await results.readexactly(LENGTH.size))))
        if isinstance(result.summary, BadRequest):
            raise result.summary
        sizes = (min(PIECE_BYTES, result.size - start) for start in range(0, result.size, PIECE_BYTES))
        return result.summary, [await results.readexactly(size) for size in sizes]


def _parse_if_quick(codec: Codec, pieces: Pieces, envelope: Envelope) -> tuple[Summary, Pieces] | None:
    raw = b"".join(pieces)
    size = measure(raw, MOST_VALUES_HERE) if len(raw) > MOST_VALUES_HERE else None
    if size and size.values > MOST_VALUES_HERE:
        return None
    pieces.clear()
    summary, shared = parse_body(codec, raw, envelope, size)
    return summary, [b"".join(encode_fields(shared))]


async def _start_process() -> asyncio.subprocess.Process:
    """It has a session of its own, so that a signal which drains the router does not end it first."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {parser_process.__name__} import main; main()"
    pipe = asyncio.subprocess.PIPE
    return await asyncio.create_subprocess_exec(
        sys.executable, "-c", code, *sys.path, stdin=pipe, stdout=pipe, limit=PIECE_BYTES, start_new_session=True
    )
