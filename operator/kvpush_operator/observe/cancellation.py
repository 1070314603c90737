"""Ends a loop that outlives its errors, once its task has been cancelled."""

import asyncio


def raise_if_cancelled() -> None:
    """`asyncio.gather` raises a child's error in place of a cancellation that comes at the same moment."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
