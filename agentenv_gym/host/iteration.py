"""Letting plain code iterate over an asynchronous generator."""

import asyncio
import functools
import os
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Generator
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class BothWays(Generic[T]):
    """Items for `async for`, on the caller's event loop, or for `for`, on one in another thread."""

    def __init__(self, items: AsyncGenerator[T, None]) -> None:
        self._items = items
        self._plain_items = _iterate(items)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return await anext(self._items)

    async def aclose(self) -> None:
        """Stop an `async for` that was left early, and wait for its clean-up."""
        await self._items.aclose()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        return next(self._plain_items)

    def close(self) -> None:
        """Stop a `for` that was left early, and wait for its clean-up."""
        self._plain_items.close()


def _iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            yield _wait_for(anext(items))
    except StopAsyncIteration:
        return
    except GeneratorExit:
        # At the interpreter's exit, the loop's thread no longer runs.
        if not sys.is_finalizing():
            _wait_for(items.aclose())
        raise


def _wait_for(work: Awaitable[T]) -> T:
    async def awaiting() -> T:
        return await work

    future = asyncio.run_coroutine_threadsafe(awaiting(), _lasting_loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()


@functools.cache
def _lasting_loop(process: int) -> asyncio.AbstractEventLoop:
    """Return a loop for users' coroutines. Their clients stay tied to the first loop they meet."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="agentenv-policy", daemon=True).start()
    return loop
