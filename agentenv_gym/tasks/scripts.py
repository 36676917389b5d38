"""Running a task's own scripts in a VM."""

from collections.abc import Iterable, Mapping

from agentenv_gym.guest import protocol as wire
from agentenv_gym.sandbox import Result
from agentenv_gym.sandbox.files import Entry
from agentenv_gym.sandbox.machine import Machine

ROOT_USER = "0"

_OUTPUT_BYTES = 1 << 16


def run(
    machine: Machine, command: str, seconds: float, user: str, env: Mapping[str, str] | None = None
) -> Result:
    request = wire.RunProcess(command.encode(), "", dict(env or {}), user, seconds, _OUTPUT_BYTES)
    return Result._from_guest(machine.call(request, wire.Output, seconds), _OUTPUT_BYTES)


def command_for(folder: str, name: str, entries: Iterable[Entry]) -> str:
    """Return how to run a script. One for a shell gets the image's best, whatever it asks for."""
    text = next((entry.data or b"" for entry in entries if entry.path == name), b"")
    first_line = text.partition(b"\n")[0].decode(errors="replace")
    words = first_line[2:].split() if first_line.startswith("#!") else []
    if not words or any(word.rpartition("/")[2] in ("sh", "bash") for word in words):
        options = [word for word in words[1:] if word.startswith("-") and word != "-S"]
        words = ['"$0"', *options]
    return f"exec {' '.join(words)} {folder}/{name}"


def ending(result: Result, seconds: float) -> str:
    how = f"took over {seconds:g} s" if result.timed_out else f"exited with {result.exit_code}"
    return f"{how}:\n{result.output[-4000:]}"
