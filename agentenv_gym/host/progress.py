"""Telling the user about long work, on standard error."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.text import Text

_spinner = threading.Lock()


@contextmanager
def working(title: str) -> Iterator[Callable[[str], None]]:
    """Announce some work, and yield a function that shows its latest detail on a terminal."""
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    started = time.monotonic()
    with ExitStack() as stack:
        status = console.status(title)
        if console.is_terminal and _spinner.acquire(blocking=False):
            stack.callback(_spinner.release)
            stack.enter_context(status)
        else:
            console.print(f"{title}...")
        yield lambda detail: status.update(Text.assemble(title, (f"  {detail[:60]}", "dim")))
    console.print(f"{title}: done in {time.monotonic() - started:.0f} s")
