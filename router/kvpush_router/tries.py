"""One try at serving a request. It counts as load on its engines from when it is made until it is closed."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from kvpush_router.engines import Engine, Load
from kvpush_router.errors import Reason
from kvpush_router.legs import Call, Legs, Reply

_background: set[asyncio.Task[None]] = set()


def in_background(work: Coroutine[Any, Any, None]) -> None:
    """For clean-up that must outlive the client's request. The event loop itself keeps no strong reference."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)


class Try(ABC):
    def __init__(self, call: Call, engine: Engine, legs: Legs, on_room: Callable[[], None]) -> None:
        self.call, self.legs, self.on_room = call, legs, on_room
        self.engine = engine  # the one that answers
        self.id = engine.tag + secrets.token_hex(12)  # never the client's: push matches KV to requests by id
        self.load = Load(engine, 0)
        self.reply: Reply | None = None

    @property
    def headers(self) -> dict[str, str]:
        """Tell the client how its request was served."""
        return {"X-KVPush-Engine": self.engine.name}

    @abstractmethod
    async def run(self) -> Reply: ...

    async def prefill_usage(self) -> dict[str, Any] | None:
        """The usage figures of the engine that read the prompt, if that was another one."""
        return None

    def close(self, client_left: bool) -> None:
        if self.reply:
            self.reply.close()
        self.load.end()
        self.on_room()


class OneEngine(Try):
    def __init__(self, call: Call, engine: Engine, legs: Legs, on_room: Callable[[], None], reason: Reason) -> None:
        super().__init__(call, engine, legs, on_room)
        self.reason = reason

    @property
    def headers(self) -> dict[str, str]:
        return {"X-KVPush-Served": self.reason.header, **super().headers}

    async def run(self) -> Reply:
        self.reply = await self.legs.send(self.engine, self.call, self.id, self.call.body.for_answer(self.id))
        return self.reply
