"""The public face of one VM."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NoReturn, Self

from agentenv_gym.errors import InvalidState
from agentenv_gym.guest import protocol as wire
from agentenv_gym.host import metrics
from agentenv_gym.images import catalog
from agentenv_gym.sandbox import arguments, files, idle
from agentenv_gym.sandbox.bundle import Bundle, Origin
from agentenv_gym.sandbox.residence import Residence
from agentenv_gym.sandbox.result import Result
from agentenv_gym.sandbox.snapshot import Snapshot, checked_labels
from agentenv_gym.sandbox.template import started_template
from agentenv_gym.settings import MAX_OUTPUT_BYTES, Settings


class Sandbox:
    """A microVM that runs commands, and can be snapshotted and forked with its processes alive.

    Calls from several threads take turns. `HostError` and `GuestError` mean that the VM is lost.

    Example:
        >>> with Sandbox() as box:
        ...     _ = box.shell("greeting=hello")
        ...     (twin,) = box.fork(1)
        >>> twin.shell("echo $greeting").output
        'hello\\n'
    """

    def __init__(self, image: str | None = None, **settings: Any) -> None:
        """Start a VM. The first one with a store builds the guest, which takes about a minute.

        Args:
            image: A registry reference, `oci:PATH[:TAG]` or `docker-archive:PATH`.
            settings: Any of docs/settings.md, or `config=` with a TOML file of them.
        """
        loaded = Settings.load(**settings)
        source = None if image is None else catalog.named(loaded, image)
        self._start(started_template(loaded, source), loaded)

    @classmethod
    def restore(cls, snapshot: Snapshot | str, **settings: Any) -> Self:
        """Start a VM from a snapshot or its id. It has the CPUs, memory and disk that it had."""
        loaded = Settings.load(**settings)
        if isinstance(snapshot, Snapshot):
            loaded = loaded.with_defaults(**snapshot._settings.model_dump(exclude_unset=True))
        if not (isinstance(snapshot, Snapshot) and snapshot._is_cached()):
            snapshot = Snapshot._find(snapshot, loaded)
        with snapshot._opened() as bundle:
            return cls._from(bundle, loaded)

    def shell(self, script: str, timeout: float | None = None) -> Result:
        """Run a script in the persistent shell. `timeout` defaults to `step_timeout`."""
        seconds = arguments.timeout(self._settings.step_timeout if timeout is None else timeout)
        data = arguments.script(script)
        return self._result(wire.RunInShell(data, seconds, self._capture_bytes, asks_for_time=True))

    def run(
        self,
        command: str,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float = 60,
    ) -> Result:
        """Run a command in a fresh shell, which shares no state with the persistent one.

        Args:
            command: A shell script.
            cwd: Where to run it. The default is the working folder that the sandbox began with.
            env: Variables to add to the image's.
            user: A name or a number, with an optional `:group`. The default is the image's.
            timeout: Seconds after which the command and its children are killed.
        """
        request = wire.RunProcess(
            script=arguments.command(command),
            cwd="" if cwd is None else arguments.path(cwd),
            env=arguments.variables(env or {}),
            user="" if user is None else str(user),
            timeout=arguments.timeout(timeout),
            output_limit=self._capture_bytes,
            asks_for_time=True,
        )
        return self._result(request)

    def read_file(self, path: str | os.PathLike[str]) -> bytes:
        """Return a regular file of up to 256 MiB."""
        with self._using() as machine:
            return files.read_file(machine, arguments.path(path))

    def write_file(self, path: str | os.PathLike[str], data: bytes | str) -> None:
        """Write a file of up to 256 MiB, making its folder if need be. Text is written as UTF-8."""
        with self._using() as machine:
            files.write_file(machine, arguments.path(path), arguments.contents(data))

    def snapshot(self, labels: Mapping[str, str] | None = None) -> Snapshot:
        """Save memory, processes and disk. The sandbox carries on."""
        with self._saved(checked_labels(labels)) as bundle:
            return Snapshot._register(bundle, self._settings)

    def fork(self, count: int) -> list[Self]:
        """Start `count` independent copies of this sandbox, running processes included."""
        arguments.count(count)
        with metrics.timing("fork"), self._saved() as bundle:
            return self._many_from(bundle, self._settings, count)

    def pause(self) -> None:
        """Stop the VM's CPUs until the next call."""
        self._residence.pause()

    def suspend(self) -> None:
        """Save the VM and end its process, which frees its memory, until the next call."""
        self._residence.suspend()

    def close(self) -> None:
        """End the VM at once, even while another thread waits for it. Closing twice is harmless."""
        self._residence.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidState("a Sandbox cannot be pickled or copied: use its snapshot() or fork()")

    @classmethod
    def _from(cls, origin: Origin, settings: Settings, *, is_standby: bool = False) -> Self:
        self = cls.__new__(cls)
        self._start(origin, settings, is_standby)
        return self

    @classmethod
    def _many_from(cls, bundle: Bundle, settings: Settings, count: int) -> list[Self]:
        """Start all of the sandboxes, or none."""
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            starts = [threads.submit(cls._from, bundle, settings) for _ in range(count)]
        with ExitStack() as undo:
            for start in starts:
                if not start.exception():
                    undo.callback(start.result().close)
            started = [start.result() for start in starts]
            undo.pop_all()
        return started

    @property
    def _capture_bytes(self) -> int:
        """Plain output is cut only after it has been rendered, so the guest must keep more."""
        return MAX_OUTPUT_BYTES if self._settings.plain_output else self._settings.max_output_bytes

    def _result(self, request: wire.RunInShell | wire.RunProcess) -> Result:
        with self._using() as machine:
            reply = machine.call(request, wire.Output, request.timeout)
        settings = self._settings
        return Result._from_guest(reply, settings.max_output_bytes, settings.plain_output)

    def _fork_with(self, settings: Settings) -> Self:
        with self._saved() as bundle:
            return self._from(bundle, settings)

    def _start(self, origin: Origin, settings: Settings, is_standby: bool = False) -> None:
        self._settings = settings
        self._residence = Residence(settings, origin, is_standby)
        self._using, self._saved = self._residence.using, self._residence.saved
        idle.watch(self._residence)
