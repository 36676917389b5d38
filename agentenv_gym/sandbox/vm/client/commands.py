"""Scripts and programs that run to their end: in the persistent shell, or in a fresh process."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import Any

from agentenv_gym.guest import protocol as wire
from agentenv_gym.sandbox.result import Ends, OutputFormat, Result
from agentenv_gym.sandbox.vm.client.calls import AgentHost, Call, ask, require, understands
from agentenv_gym.sandbox.vm.client.channel import MAX_CREDIT_SECONDS
from agentenv_gym.settings import MAX_OUTPUT_BYTES

_INPUT_BYTES = 1 << 20
_MIN_EXTENSION_SECONDS = 0.1


@dataclass(frozen=True)
class Command:
    """What to start in a fresh process. An empty `cwd` or `user` means the container's."""

    text: bytes
    """A shell script, or else a program and its arguments, each ended by a NUL."""
    cwd: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    user: str = ""


def joined(argv: Sequence[str]) -> bytes:
    return b"".join(os.fsencode(word) + b"\0" for word in argv)


async def run_in_shell(
    host: AgentHost, script: bytes, seconds: float, output: OutputFormat
) -> Result:
    channel = host.channel
    request = wire.RunInShell(script, seconds, _bytes_to_capture(output), asks_for_time=True)
    async with channel.turn():
        channel.shell_seconds += seconds
        with _TimedCall(host) as call:
            reply = await call.ask_for(request, wire.Output, channel.shell_seconds)
        channel.shell_seconds = 0.0
    await call.check_host(timed_out=reply.timed_out)
    return _result_of(reply, output)


async def run(
    host: AgentHost, command: Command, seconds: float, output: OutputFormat, data: bytes = b""
) -> Result:
    """Run a command in a fresh process, with `data` as its input."""
    if not understands(host, wire.Run):
        return await _run_on_older_agent(host, command, seconds, output, data)
    limit = _bytes_to_capture(output)
    where = command.cwd, dict(command.env), command.user
    message: wire.Message = wire.Run(
        command.text, *where, seconds, limit, output.is_separate, data[:_INPUT_BYTES], len(data)
    )
    heads = bytearray(), bytearray()
    with _TimedCall(host) as call:
        for offset in range(_INPUT_BYTES, len(data), _INPUT_BYTES):
            await call.ask(message, wire.Done)
            message = wire.Continue(data[offset : offset + _INPUT_BYTES])
        ends_at = time.monotonic() + seconds
        while True:
            left = max(0.0, ends_at + call.granted - time.monotonic())
            reply = await call.ask_for(message, wire.Partial | wire.Finished, left)
            if isinstance(reply, wire.Finished):
                break
            head, message = heads[reply.is_stderr], wire.Continue()
            if not wire.PARTIAL_BYTES <= len(reply.data) <= limit - len(head):
                await call.reject("a part of an output that has the wrong size")
            head += reply.data
    await call.check_host(timed_out=reply.timed_out)
    stdout = Ends(b"".join([heads[0], reply.stdout_head]), reply.stdout_tail, reply.stdout_total)
    stderr = Ends(b"".join([heads[1], reply.stderr_head]), reply.stderr_tail, reply.stderr_total)
    return output.result(stdout, stderr, reply.exit_code, timed_out=reply.timed_out)


async def launch(
    host: AgentHost, argv: Sequence[str], seconds: float, limit: int, *, is_init: bool, cwd: str
) -> Result:
    """Start a service, or process 1, and wait until it has exited or settled."""
    words, started = joined(argv), time.monotonic()
    reply = await ask(host, wire.Launch(words, seconds, limit, is_init, cwd), wire.Output, seconds)
    await host.check_host_after_script(started, timed_out=reply.timed_out)
    return _result_of(reply, OutputFormat(limit))


class _TimedCall(Call):
    """A call whose command gets back the time that it has waited for the store.

    Attributes:
        granted: The seconds that have been added to its time limit.
    """

    granted = 0.0
    _has_had_its_time = False

    async def ask_for(
        self, message: wire.Message, expected: type[wire.Message] | UnionType, seconds: float
    ) -> Any:
        """Do as `ask` does, and answer each `Overdue` on the way."""
        reply = await self.ask(message, expected | wire.Overdue, seconds)
        while isinstance(reply, wire.Overdue):
            waited = await self._host.waited_since(self.started)
            owed = min(waited, MAX_CREDIT_SECONDS) - self.granted
            if owed < _MIN_EXTENSION_SECONDS:
                self._has_had_its_time = waited < MAX_CREDIT_SECONDS
                return await self.ask(wire.Extend(0.0), expected)
            self.granted += owed
            reply = await self.ask(wire.Extend(owed), expected | wire.Overdue, owed)
        return reply

    async def check_host(self, *, timed_out: bool) -> None:
        """Raise if the host has spoilt the command. Waits that were given back did not."""
        is_cut_short = timed_out and not self._has_had_its_time
        await self._host.check_host_after_script(self.started, timed_out=is_cut_short)


async def _run_on_older_agent(
    host: AgentHost, command: Command, seconds: float, output: OutputFormat, data: bytes
) -> Result:
    for is_used, feature in [
        (b"\0" in command.text, "running a list"),
        (data, "input"),
        (output.is_separate, "separate=True"),
        (seconds == math.inf, "timeout=None"),
        (output.limit > MAX_OUTPUT_BYTES, f"max_output_bytes above {MAX_OUTPUT_BYTES}"),
    ]:
        if is_used:
            require(host, wire.Run, feature)
    where = command.cwd, dict(command.env), command.user
    limit = _bytes_to_capture(output)
    request = wire.RunProcess(command.text, *where, seconds, limit, asks_for_time=True)
    async with host.channel.turn():
        call = _TimedCall(host)
        reply = await call.ask_for(request, wire.Output, seconds)
    await call.check_host(timed_out=reply.timed_out)
    return _result_of(reply, output)


def _result_of(reply: wire.Output, output: OutputFormat) -> Result:
    return output.result(
        Ends(reply.head, reply.tail, reply.total),
        Ends(),
        reply.exit_code,
        timed_out=reply.timed_out,
        shell_exited=reply.shell_exited,
    )


def _bytes_to_capture(output: OutputFormat) -> int:
    # Plain output is cut only after it has been rendered, so the guest must keep more of it.
    return max(output.limit, MAX_OUTPUT_BYTES) if output.is_plain else output.limit
