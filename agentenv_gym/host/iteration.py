"""Letting plain code iterate over an asynchronous generator."""

import asyncio
import functools
import os
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class BothWays(Generic[T]):
    """Items for `async for`, on the caller's event loop, or for `for`, on one in another thread."""

    def __init__(self, items: AsyncGenerator[T, None]) -> None:
        self._items = items

    def __aiter__(self) -> AsyncGenerator[T, None]:
        return self._items

    def __iter__(self) -> Iterator[T]:
        try:
            while True:
                yield _wait_for(anext(self._items))
        except StopAsyncIteration:
            return
        except GeneratorExit:
            # At the interpreter's exit, the loop's thread no longer runs.
            if not sys.is_finalizing():
                _wait_for(self._items.aclose())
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
