"""Child processes that cannot outlive this one, even if it is killed with SIGKILL."""

import functools
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from agentenv_gym.host import programs

T = TypeVar("T")

# Descriptors, unlike ids, never come to mean another process.
_WATCHER = """
import contextlib, select, signal, sys
leader, *followers = map(int, sys.argv[1:])
watch = select.poll()
watch.register(leader, select.POLLIN)
watch.poll()
for follower in followers:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(follower, signal.SIGKILL)
"""


def spawn(
    argv: Sequence[str | Path], *, cwd: Path, log: IO[bytes], pass_fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Start a process that dies with us, sees none of our variables, and is deaf to Ctrl-C."""
    setpriv = programs.require("setpriv", "start a VM")
    # We may have died before the child asked to die with us, so it checks afterwards.
    check_parent = f'[ "$PPID" = {os.getpid()} ] && exec "$@"'
    started = on_lasting_thread(
        lambda: subprocess.Popen(
            [setpriv, "--pdeathsig", "KILL", "/bin/sh", "-c", check_parent, "sh", *argv],
            cwd=cwd,
            env={},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=pass_fds,
            start_new_session=True,
        )
    )
    try:
        return started.result()
    except KeyboardInterrupt:
        end(started.result())
        raise


def end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


@contextmanager
def dying_with_us(pids: Iterable[int]) -> Iterator[None]:
    """Have processes that others started for us killed, should we die during the block."""
    with ExitStack() as stack:
        handles = []
        for pid in os.getpid(), *pids:
            with suppress(ProcessLookupError):
                handles.append(os.pidfd_open(pid))
                stack.callback(os.close, handles[-1])
        argv = [sys.executable, "-IS", "-c", _WATCHER, *map(str, handles)]
        watcher = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, pass_fds=handles, start_new_session=True
        )
    try:
        yield
    finally:
        end(watcher)


def on_lasting_thread(function: Callable[[], T]) -> Future[T]:
    """Call `function` on a thread that never ends.

    The parent-death signal fires when the thread that started a child ends, not its process.
    """
    future: Future[T] = Future()

    def job() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    _jobs(os.getpid()).put(job)
    return future


@functools.cache
def _jobs(pid: int) -> queue.SimpleQueue[Callable[[], None]]:
    """Return the queue of the lasting thread. It is keyed by `pid` since a fork has no threads."""
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=serve, name="agentenv-spawner", daemon=True).start()
    return jobs
