"""`Sandbox`: the public face of one VM."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import NoReturn, Self, Unpack

from agentenv_gym.errors import InvalidState
from agentenv_gym.host import event_loop
from agentenv_gym.keywords import SettingKeywords
from agentenv_gym.sandbox import arguments, sources
from agentenv_gym.sandbox.any_vm import AnyVm
from agentenv_gym.sandbox.handles import Forward, Process
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.operations import changes as differences
from agentenv_gym.sandbox.operations import commands, files, ports, processes
from agentenv_gym.sandbox.operations.commands import AnyPath, CommandLine
from agentenv_gym.sandbox.result import Result
from agentenv_gym.sandbox.snapshot import Snapshot
from agentenv_gym.sandbox.sources import AnyTask
from agentenv_gym.sandbox.vm.client.inspection import ChangeKind


class Sandbox:
    """A microVM that runs commands, and can be snapshotted and forked with its processes alive.

    Calls from several threads overlap, except that those of `shell` take turns. Ctrl-C ends the
    command that a call is running. `HostError` and `GuestError` mean that the VM is lost.

    Example:
        >>> with Sandbox() as box:
        ...     _ = box.shell("greeting=hello")
        ...     (twin,) = box.fork(1)
        >>> twin.shell("echo $greeting").output
        'hello\\n'
    """

    def __init__(
        self,
        image: AnyPath | None = None,
        *,
        task: AnyTask | None = None,
        **settings: Unpack[SettingKeywords],
    ) -> None:
        """Start a VM. The first one with a store builds the guest, which takes about a minute.

        Args:
            image: A registry reference, `oci:PATH[:TAG]`, `docker-archive:PATH`, or the path of a
                folder with a Dockerfile, which is built the first time.
            task: In place of an image, a `Task`. The VM is as its policy would find it.
            settings: Any of docs/settings.md, or `config=` with a TOML file of them.
        """
        self._vm = sources.start(image, task, **settings)

    @classmethod
    def restore(cls, snapshot: Snapshot | str, **settings: Unpack[SettingKeywords]) -> Self:
        """Start a VM from a snapshot or its id. It has the CPUs, memory and disk that it had."""
        return cls._around(sources.restore(snapshot, **settings))

    @property
    def state(self) -> str:
        """One of "running", "paused", "suspended", "starting", "lost" and "closed".

        Reading it does not wake the VM. docs/idling.md says what each one means.
        """
        return self._vm.state()

    def shell(self, script: str, timeout: float | None = None) -> Result:
        """Run a script in the persistent shell. `timeout` defaults to `step_timeout`."""
        return event_loop.run(self._vm.run_in_shell(script, timeout))

    def run(
        self,
        command: CommandLine,
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float | None = 60,
        *,
        input: bytes | str | None = None,
        separate: bool = False,
        max_output_bytes: int | None = None,
    ) -> Result:
        """Run a command in a fresh process, which shares no state with the persistent shell.

        Args:
            command: A shell script, or a list of a program and its arguments, which needs no shell.
            cwd: Where to run it. The default is the working folder that the sandbox began with.
            env: Variables to add to the image's.
            user: A name or a number, with an optional `:group`. The default is the image's.
            timeout: Seconds after which the command and its children are killed, or None.
            input: Its standard input, of up to 256 MiB. Text is written as UTF-8.
            separate: Whether to keep `stderr` apart from `stdout`.
            max_output_bytes: How much of each stream to keep, up to 256 MiB, if not the setting.
        """
        checked = commands.checked(command, cwd, env, user)
        return event_loop.run(
            commands.run(self._vm, checked, timeout, input, separate, max_output_bytes)
        )

    def start(
        self,
        command: CommandLine,
        cwd: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        *,
        tty: bool = False,
    ) -> Process:
        """Start a command, as `run` takes it, and return at once. `tty` gives it a terminal."""
        starting = processes.start(self._vm, commands.checked(command, cwd, env, user), tty)
        return Process(event_loop.run(starting, processes.GuestProcess.close_in_background))

    def attach(self, process_id: int) -> Process:
        """Return a fork's or a restored snapshot's own copy of the process that has this `id`."""
        return Process(event_loop.run(processes.attach(self._vm, process_id)))

    def forward(self, port: int) -> Forward:
        """Make a TCP port of the guest reachable on this host's loopback, with any `network`."""
        return Forward(event_loop.run(ports.forward(self._vm, port), ports.Forwarder.stop))

    def read_file(self, path: AnyPath) -> bytes:
        """Return a regular file of up to 256 MiB."""
        return event_loop.run(files.read_file(self._vm, path))

    def write_file(self, path: AnyPath, data: bytes | str) -> None:
        """Write a file of up to 256 MiB, making its folder if need be. Text is written as UTF-8."""
        event_loop.run(files.write_file(self._vm, path, data))

    def upload(self, source: AnyPath, target: AnyPath) -> None:
        """Copy a file or a folder in, with modes, links and times. `target` is its new path."""
        event_loop.run(files.upload(self._vm, source, target))

    def download(
        self,
        source: AnyPath,
        target: AnyPath,
        *,
        exclude: Iterable[str] = (),
        max_bytes: int = files.DOWNLOAD_BYTES,
        keep_outside_links: bool = False,
    ) -> None:
        """Copy a file or a folder out, as `upload` copies one in. It writes only under `target`.

        Args:
            source: Its path in the sandbox.
            target: Its new path on this host.
            exclude: Patterns of what to leave out, as `tar --exclude` takes them.
            max_bytes: Past this size in all, `LimitExceeded` is raised.
            keep_outside_links: Whether to keep links that lead out of the folder. Whoever reads
                through one gets a file of this host that the guest has chosen.
        """
        event_loop.run(
            files.download(self._vm, source, target, exclude, max_bytes, keep_outside_links)
        )

    def changes(self, path: AnyPath = "/") -> dict[str, ChangeKind]:
        """Return each path that was "added", "changed" or "deleted" since the template.

        It covers `path` and all beneath it, except volumes and /dev. No program of the sandbox is
        asked, so none can hide a change.
        """
        return self._vm.apply(partial(differences.changes, path=path))

    def diff(self, path: AnyPath = "/", *, max_bytes: int = differences.DIFF_BYTES) -> str:
        """Return those changes as a unified diff, cut to `max_bytes`. Only text files are shown."""
        return self._vm.apply(partial(differences.diff, path=path, max_bytes=max_bytes))

    def snapshot(self, labels: Mapping[str, str] | None = None) -> Snapshot:
        """Save memory, processes and disk, without waiting for commands. The sandbox carries on."""
        return self._vm.snapshot(arguments.labels(labels))

    def fork(self, count: int) -> list[Self]:
        """Start `count` independent copies of this sandbox, running processes included."""
        return [self._around(vm) for vm in self._vm.fork(arguments.count(count))]

    def pause(self) -> None:
        """Stop the VM's CPUs until the next call. While a call is under way, this does nothing."""
        self._vm.apply(ManagedVm.pause)

    def suspend(self) -> None:
        """Do as `pause` does, and also save the VM and end its process, which frees its memory."""
        self._vm.apply(ManagedVm.suspend)

    def close(self) -> None:
        """End the VM at once, even while another thread waits for it. Closing twice is harmless."""
        self._vm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidState("a Sandbox cannot be pickled or copied: use its snapshot() or fork()")

    @classmethod
    def _around(cls, vm: AnyVm) -> Self:
        self = cls.__new__(cls)
        self._vm = vm
        return self


def as_sandbox(vm: AnyVm) -> Sandbox:
    """Wrap a VM that one of our layers has started. A constructor would add to the public API."""
    return Sandbox._around(vm)  # noqa: SLF001
