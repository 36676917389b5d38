"""One process of the persistent shell.

The shell is interactive, without a terminal, because only an interactive shell survives SIGINT by
dropping all that it was doing and reading its next line. For each step the agent types two lines:
one sources the script, the other reports its status. Script, output and status are reached by path
in a read-only folder, so a script has no descriptor to close and no variable or prompt to spoil.
A shell that stops obeying the two lines is replaced.
"""

import itertools
import os
import re
import signal
import subprocess
import time
from contextlib import suppress

from . import linux, loop, processes
from .container import Container
from .deadlines import Deadline, TimeLimit
from .mounts import CONTROL_IN_CONTAINER
from .output import Pump

_ABORT = signal.SIGRTMAX
_RESPONSE_SECONDS = 10.0
_POLL_SECONDS = 0.05
_MAX_IGNORED_ABORTS = 5
_MAX_PENDING_REPORTS = _MAX_IGNORED_ABORTS + 3
# Red Hat's images alias rm, cp and mv to ask first, and a step has no input to answer with.
_READ_BASHRC = b"""\
[[ -r /etc/bash.bashrc ]] && . /etc/bash.bashrc
[[ -r ~/.bashrc ]] && . ~/.bashrc
[[ ${BASH_ALIASES[rm]-} == 'rm -i' ]] && unalias rm
[[ ${BASH_ALIASES[cp]-} == 'cp -i' ]] && unalias cp
[[ ${BASH_ALIASES[mv]-} == 'mv -i' ]] && unalias mv
:
"""


class Session:
    """One shell process."""

    def __init__(self, container: Container, pump: Pump) -> None:
        self._pump, self._control = pump, container.control
        program = container.find_shell()
        self._is_bash = is_bash = program.endswith("bash")
        # The backslash bypasses aliases, and `builtin` or `command` bypasses functions.
        self._builtin = r"\builtin" if is_bash else r"\command"
        options = "--norc --noprofile --noediting +o history +H -i" if is_bash else "-i"
        with container.files():
            cwd = container.workdir if os.path.isdir(container.workdir) else "/"
        argv: list[str | bytes] = [program, *options.split()]
        self._process = container.spawn(argv, cwd=cwd, stdin=subprocess.PIPE)
        assert self._process.stdin
        self._stdin = self._process.stdin
        os.set_blocking(self._stdin.fileno(), False)
        self._stdin_name = os.readlink(f"/proc/self/fd/{self._stdin.fileno()}")
        self._exited = os.pidfd_open(self._process.pid)
        self._status = self._control.new_fifo("status", os.O_RDWR)
        self._child_list = processes.open_child_list(self._process.pid)
        self._run_line = self._source(
            "script", "</dev/null", f">>{CONTROL_IN_CONTAINER}/output 2>&1"
        )
        self._requests = itertools.cycle(map(self._write_report, range(_MAX_PENDING_REPORTS)))
        self._reports = self._awaited = b""
        self._bytes_sent = 0
        self._earlier_children: list[int] = []
        self._is_unused = True

    async def prepare(self, bashrc_timeout: float) -> None:
        """Set a new shell up. With `bashrc_timeout`, bash has that long to read its files."""
        is_bash = self._is_bash
        # Bash saves redirected descriptors from 10 up, where scripts put their lock files. Taking
        # 10 to 19 makes it use higher ones.
        lines = f"exec {' '.join(f'{n}</dev/null' for n in range(10, 20))}\n" if is_bash else ""
        if is_bash and bashrc_timeout:
            # Left to itself, bash would let these files read the lines that the agent types.
            self._control.write("bashrc", _READ_BASHRC)
            lines += self._source("bashrc", "</dev/null")
        self._request_status(lines)
        if await self._wait_for_status(Deadline(max(bashrc_timeout, _RESPONSE_SECONDS))) is None:
            self._kill()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def has_read(self) -> bool:
        """Tell whether the shell has read any of the lines that were typed last."""
        return linux.unread_bytes(self._stdin.fileno()) < self._bytes_sent

    async def run(self, limit: TimeLimit) -> int | None:
        """Run the script and return its status, or None if it still runs when time is up."""
        self._earlier_children = processes.read_child_list(self._child_list)
        line = self._run_line
        if self._is_unused:
            # Every episode starts from the same saved shell, whose $RANDOM would repeat.
            line = f"RANDOM={int.from_bytes(os.urandom(3))}; {line}"
            self._is_unused = False
        limit.restart()
        self._request_status(line)
        # Typing usually hands the CPU to the shell, so a short script may be over already.
        if (exit_code := self._read_status()) is None:
            # Most others are over before their output fills a pipe. Waking for it would slow them.
            self._pump.is_resting = True
            exit_code = await self._wait_for_status(Deadline(min(limit.seconds, _POLL_SECONDS)))
            self._pump.is_resting = False
        if exit_code is None:
            exit_code = await self._wait_for_status(limit)
        if exit_code is not None and not self._has_our_stdin():
            await self._wait_for_exit()
        return exit_code

    async def abort(self) -> None:
        """Drop the rest of the script, and kill all that it started but its background jobs."""
        deadline = time.monotonic() + _RESPONSE_SECONDS
        self._interrupt()
        ignored = 0
        while await self._wait_for_status(Deadline(_POLL_SECONDS)) is None:
            blockers = self._blockers()
            if await self._wait_for_status(Deadline(0)) is not None:
                break
            if ignored == _MAX_IGNORED_ABORTS or time.monotonic() > deadline:
                self._kill()
            elif blockers == []:
                self._interrupt()
                ignored += 1
            for pid in blockers or []:
                processes.kill_tree(pid)
        if self.is_alive() and self._new_children():
            await self._kill_all_but_jobs(deadline - time.monotonic() + _RESPONSE_SECONDS)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._stdin.close()
        os.close(self._exited)
        os.close(self._status)
        os.close(self._child_list)

    def _has_our_stdin(self) -> bool:
        try:
            return os.readlink(f"/proc/{self._process.pid}/fd/0") == self._stdin_name
        except OSError:
            return False

    async def _wait_for_exit(self) -> None:
        """Wait for a shell that has lost its input to exit, so this step gets its last output."""
        deadline = time.monotonic() + _RESPONSE_SECONDS
        # A trap may only have redirected it for a moment.
        while self.is_alive() and not self._has_our_stdin():
            if time.monotonic() > deadline:
                self._kill()
            await loop.wait([self._exited], deadline=time.monotonic() + _POLL_SECONDS)

    def _interrupt(self) -> None:
        processes.send(self._process.pid, _ABORT)
        processes.send(self._process.pid, signal.SIGCONT)
        self._request_status()

    def _kill(self) -> None:
        processes.send(self._process.pid, signal.SIGSTOP)
        for child in self._new_children():
            processes.kill_tree(child)
        self._process.kill()
        self._process.wait()

    def _blockers(self) -> list[int] | None:
        """Return the processes that keep the shell from its trap, or None if it is not asleep."""
        pid, children = self._process.pid, self._new_children()
        match processes.blocked_in(pid):
            case None:
                return None
            case (linux.SYS_WAIT4, _):
                # The foreground job is always the youngest child.
                return children[-1:]
            case (linux.SYS_READ, descriptor) if descriptor:
                # A command substitution lasts as long as anything holds its pipe.
                return processes.writers_to(pid, descriptor)
        return []

    async def _kill_all_but_jobs(self, seconds: float) -> None:
        """End process substitutions, which would write into later steps."""
        self._request_status(
            f"{self._builtin} jobs -l >>{CONTROL_IN_CONTAINER}/status && {self._builtin} :\n"
        )
        if await self._wait_for_status(Deadline(seconds)) is not None:
            jobs = set(map(int, re.findall(rb"(?m)^(?:\[\d+\] ?[-+]?)? +(\d+) ", self._reports)))
            for child in self._new_children():
                if processes.id_in_container(child) not in jobs:
                    processes.kill_tree(child)

    def _new_children(self) -> list[int]:
        earlier = set(self._earlier_children)
        return [child for child in processes.children(self._process.pid) if child not in earlier]

    def _source(self, name: str, *words: str) -> str:
        # With `&&`, a failed script does not trip `set -e` a second time, out here.
        command = f"{self._builtin} . {CONTROL_IN_CONTAINER}/{name} {' '.join(words)}"
        return f"{command} && {self._builtin} :\n"

    def _write_report(self, number: int) -> tuple[str, bytes]:
        """Write a script that reports the status. Return the line that runs it, and its mark.

        The report also arms the abort trap, disarms the prompts, and leaves `$?` as it was. It is
        sourced as scripts are, so a shell that still answers can still run them.
        """
        builtin, name = self._builtin, f"report{number}"
        status = '"$1"' if self._is_bash else "$?"
        # SIGINT from outside would not do: a script may ignore it, and bash forgets it when the
        # foreground job dies of anything else.
        abort = f"{builtin} trap - INT; {builtin} kill -INT $$"
        commands = (
            f"echo '<'{status}' {name}>'",
            f"trap '{abort}' {_ABORT:d}",
            "unset PROMPT_COMMAND PS0 PS1 TMOUT",
            f"return {status}",
        )
        report = "; ".join(f"{builtin} {command}" for command in commands)
        # Only bash passes arguments to a sourced script. Otherwise `eval` expands the status first.
        text = report if self._is_bash else f'{builtin} eval "{report}"'
        self._control.write(name, f"{text}\n".encode())
        line = self._source(name, '"$?"' * self._is_bash, f">>{CONTROL_IN_CONTAINER}/status")
        return line, f" {name}>".encode()

    def _request_status(self, first: str = "") -> None:
        """Send `first`, then a line that reports the status. Earlier reports no longer count."""
        line, self._awaited = next(self._requests)
        lines, self._reports = first + line, b""
        self._bytes_sent = 0
        # A shell that has exited or stopped reading sends no report, which the caller detects.
        with suppress(BrokenPipeError, BlockingIOError):
            self._bytes_sent = os.write(self._stdin.fileno(), lines.encode())

    async def _wait_for_status(self, deadline: Deadline) -> int | None:
        """Wait for the status of the last script, which is the shell's own if it has exited."""
        while ready := await deadline.wait((self._status, self._exited)):
            if self._status in ready and (status := self._read_status()) is not None:
                return status
            if self._exited in ready:
                return processes.exit_code(self._process)
        return None

    def _read_status(self) -> int | None:
        """Return the status in the awaited report, if that has come. This never waits."""
        try:
            self._reports = self._reports[-(1 << 16) :] + os.read(self._status, 1 << 16)
        except BlockingIOError:
            return None
        before, is_answered, _ = self._reports.partition(self._awaited)
        status = before.rpartition(b"<")[2]
        return int(status) if is_answered and status.isdigit() and len(status) <= 3 else None
