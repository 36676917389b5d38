"""Looking at processes and ending them, through /proc."""

import os
import signal
import subprocess
from contextlib import suppress


def children(pid: int) -> list[int]:
    """Return the children of all of a process's threads. One thread's come oldest first."""
    found: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
                found += map(int, file.readall().split())
    return found


def is_waiting(pid: int) -> bool:
    """Tell whether a process is blocked on something else, and not just short of CPU."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2].startswith(b"S")


def kill_tree(pid: int) -> None:
    """Kill a process and its descendants. Each is stopped first, so none forks an escapee."""
    tree = [pid]
    for member in tree:
        send(member, signal.SIGSTOP)
        tree += children(member)
    for member in tree:
        send(member, signal.SIGKILL)


def send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def exit_code(process: subprocess.Popen[bytes]) -> int:
    """Wait for a process, and return its status as a shell would show it."""
    code = process.wait()
    return code if code >= 0 else 128 - code
