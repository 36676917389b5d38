"""A task's template: the booted image, with the task's files in place and its services running."""

from dataclasses import astuple

from agentenv_gym.errors import GuestError, InvalidTask, LimitExceeded, SandboxOSError
from agentenv_gym.guest import protocol as wire
from agentenv_gym.sandbox import Result, Sandbox, files
from agentenv_gym.sandbox.bundle import Bundle
from agentenv_gym.sandbox.machine import Machine
from agentenv_gym.sandbox.template import derived_template
from agentenv_gym.settings import Settings
from agentenv_gym.tasks.task import Task

_SETUP = "setup.sh"
# On a tmpfs, so that no trace of the script, which may give answers away, reaches the disk.
_SETUP_IN_GUEST = "/dev/shm/setup.sh"
_SETUP_OUTPUT_BYTES = 4000


class Templates:
    """Starts tasks' VMs. It reads a task's files once, when the task is first used."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._known: dict[Task, Bundle] = {}

    def start(self, task: Task) -> Sandbox:
        if task not in self._known or not self._known[task].folder.exists():
            self._known[task] = self._build(task)
        return Sandbox._from_bundle(self._known[task], self._settings)

    def _build(self, task: Task) -> Bundle:
        wanted = task._config.environment
        settings = self._settings.with_defaults(
            vcpus=wanted.cpus, memory_mib=wanted.memory_mb, disk_mib=wanted.storage_mb
        )
        entries = task._files("environment")
        inputs = [wanted.workdir, wanted.env, [astuple(entry) for entry in entries]]
        try:
            return derived_template(settings, inputs, lambda vm: _prepare(vm, task, entries))
        except (GuestError, LimitExceeded, SandboxOSError) as error:
            raise InvalidTask(f"cannot set up task {task.id!r}: {error}") from error


def _prepare(machine: Machine, task: Task, entries: list[files.Entry]) -> None:
    wanted = task._config.environment
    machine.call(wire.Configure(wanted.workdir, wanted.env), wire.Done)
    files.write_tree(machine, wanted.workdir, [x for x in entries if x.path != _SETUP])
    for script in (entry.data for entry in entries if entry.path == _SETUP):
        files.write_file(machine, _SETUP_IN_GUEST, script or b"")
        command, seconds = f"bash {_SETUP_IN_GUEST}".encode(), wanted.build_timeout_sec
        request = wire.RunProcess(command, "", {}, "", seconds, _SETUP_OUTPUT_BYTES)
        result = Result._from_guest(
            machine.call(request, wire.Output, seconds), _SETUP_OUTPUT_BYTES
        )
        if result.exit_code:
            end = (
                f"took over {seconds:g} s"
                if result.timed_out
                else f"exited with {result.exit_code}"
            )
            raise InvalidTask(f"{task._folder / 'environment' / _SETUP} {end}:\n{result.output}")
        machine.call(wire.Remove(_SETUP_IN_GUEST), wire.Done)
    # The script may have replaced the folder that the shell is in.
    machine.call(wire.Configure(wanted.workdir, {}), wire.Done)
