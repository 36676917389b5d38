"""Child processes that cannot outlive this one, even if it is killed with SIGKILL."""

import fcntl
import functools
import logging
import os
import queue
import select
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from agentenv_gym.host import linux, programs, threads

logger = logging.getLogger(__name__)

T = TypeVar("T")

SIGNALS_FROM_OUTSIDE = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)

_EXIT_SECONDS = 10.0

# The write ends of the pipes whose closing kills a child. See `_kill_on_close`.
_lifelines: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()

# A script that waits for the first process to exit, and then kills the others. It is given pidfds
# because a process id may be reused.
_WATCHER = f"""
import ctypes, select, signal, sys
leader, *followers = map(int, sys.argv[1:])
watch = select.poll()
watch.register(leader, select.POLLIN)
watch.poll()
for follower in followers:
    ctypes.CDLL(None).syscall({linux.SYS_PIDFD_SEND_SIGNAL}, follower, signal.SIGKILL, None, 0)
"""


def spawn(
    argv: Sequence[str | Path],
    *,
    cwd: Path,
    log: IO[bytes],
    pass_fds: Sequence[int] = (),
    confine: Callable[[], None] | None = None,
) -> subprocess.Popen[bytes]:
    """Start a process that dies with us, has an empty environment, and does not get Ctrl-C.

    `confine` is called once on the thread that starts it, so the process inherits the restrictions
    that `confine` sets, such as a seccomp filter.
    """
    setpriv = programs.require("setpriv", "start a VM")
    # We may die before the child has set its parent-death signal, so it then checks its parent.
    check_parent = f'[ "$PPID" = {os.getpid()} ] && exec "$@"'

    def start() -> subprocess.Popen[bytes]:
        reader, writer = os.pipe()
        with ExitStack() as undo, open(reader, "rb", buffering=0) as lifeline:
            held = undo.enter_context(open(writer, "wb", buffering=0))
            process = subprocess.Popen(
                [setpriv, "--pdeathsig", "KILL", "/bin/sh", "-c", check_parent, "sh", *argv],
                cwd=cwd,
                env={},
                stdin=lifeline,
                stdout=log,
                stderr=log,
                pass_fds=pass_fds,
                start_new_session=True,
            )
            _kill_on_close(lifeline, process.pid)
            process.stdin = held
            _lifelines.add(held)
            undo.pop_all()
        return process

    started = on_lasting_thread(start, confine)
    try:
        return started.result()
    except KeyboardInterrupt:
        end(started.result())
        raise


def end(process: subprocess.Popen[bytes]) -> None:
    """Kill a child. One that is stuck in a read of a FUSE file is reaped when that read ends."""
    process.kill()
    if process.stdin:
        process.stdin.close()
    if _exits_soon(process):
        process.wait()
    else:
        logger.warning("The process %d was killed, but still waits for a file.", process.pid)
        threads.start("reaper", process.wait)


def _exits_soon(process: subprocess.Popen[bytes]) -> bool:
    if process.poll() is None:
        # Without a descriptor to spare, or if another thread has reaped it, `wait` will do.
        with suppress(OSError), open(linux.pidfd_open(process.pid), "rb", buffering=0) as handle:
            watch = select.poll()
            watch.register(handle, select.POLLIN)
            return bool(watch.poll(_EXIT_SECONDS * 1000))
    return True


@contextmanager
def dying_with_us(pids: Iterable[int]) -> Iterator[None]:
    """Have these processes, which need not be our children, killed if we die during the block."""
    with ExitStack() as stack:
        handles = []
        for pid in os.getpid(), *pids:
            # A process that has exited already needs no watching.
            with suppress(ProcessLookupError):
                handles.append(linux.pidfd_open(pid))
                stack.callback(os.close, handles[-1])
        argv = [sys.executable, "-IS", "-c", _WATCHER, *map(str, handles)]
        watcher = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, pass_fds=handles, start_new_session=True
        )
    try:
        yield
    finally:
        end(watcher)


def on_lasting_thread(
    function: Callable[[], T], confine: Callable[[], None] | None = None
) -> Future[T]:
    """Call `function` on a thread that never ends.

    The parent-death signal fires when the thread that started a child ends, not its process.
    """
    return _submit(_jobs(os.getpid(), confine), function)


def _submit(jobs: queue.SimpleQueue[Callable[[], None]], function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def job() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    jobs.put(job)
    return future


@functools.cache
def _jobs(pid: int, confine: Callable[[], None] | None) -> queue.SimpleQueue[Callable[[], None]]:
    """Return the queue of a lasting thread. It is keyed by `pid` since a fork has no threads."""
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    threads.start("spawner", serve)
    if confine:
        _submit(jobs, confine).result()
    return jobs


def _kill_on_close(pipe: IO[bytes], pid: int) -> None:
    """Have the kernel kill a process when the write end of `pipe` is closed.

    A process that changes its user loses its parent-death signal, but this still works.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _drop_lifelines() -> None:
    """Close a fork's copies of the pipes, which would keep the parent's children alive."""
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)
