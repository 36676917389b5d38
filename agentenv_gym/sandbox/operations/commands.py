"""Running a command to its end in a fresh process."""

import math
import os
from collections.abc import Mapping, Sequence

from agentenv_gym.errors import LimitExceeded
from agentenv_gym.sandbox import arguments
from agentenv_gym.sandbox.any_vm import AnyVm
from agentenv_gym.sandbox.result import OutputFormat, Result
from agentenv_gym.sandbox.vm.client import commands
from agentenv_gym.sandbox.vm.client.commands import Command
from agentenv_gym.sandbox.vm.client.transfers import MAX_FILE_BYTES
from agentenv_gym.settings import MIN_OUTPUT_BYTES

AnyPath = str | os.PathLike[str]
CommandLine = str | Sequence[AnyPath]


def checked(
    command: CommandLine, cwd: AnyPath | None, env: Mapping[str, str] | None, user: str | int | None
) -> Command:
    return Command(
        arguments.command(command),
        "" if cwd is None else arguments.path(cwd),
        arguments.variables(env or {}),
        "" if user is None else str(user),
    )


async def run(
    vm: AnyVm,
    command: Command,
    timeout: float | None,
    given_input: bytes | str | None,
    separate: bool,
    max_output_bytes: int | None,
) -> Result:
    seconds = math.inf if timeout is None else arguments.timeout(timeout)
    data = b"" if given_input is None else arguments.contents(given_input, "input")
    if len(data) > MAX_FILE_BYTES:
        raise LimitExceeded(
            f"the input has {len(data)} bytes, and the limit is {MAX_FILE_BYTES}: use start, and "
            "write to the process"
        )
    limit = vm.settings.max_output_bytes if max_output_bytes is None else max_output_bytes
    limit = arguments.within(limit, "max_output_bytes", MIN_OUTPUT_BYTES, MAX_FILE_BYTES)
    # Whoever asks for the streams apart wants their bytes, and those are never rendered.
    output = OutputFormat(limit, vm.settings.plain_output and not separate, bool(separate))
    async with vm.awake() as machine:
        return await commands.run(machine, command, seconds, output, data)
