"""What users run today: a podman container for each episode, and SWE-ReX's shell on the host."""

import asyncio
import logging
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from agentenv_gym.bench.subjects import Subject
from agentenv_gym.errors import HostError, SetupError
from agentenv_gym.host import programs

IMAGE = "localhost/bench"
# podman's own limits are above what a container that it runs inside may allow.
RUN = ["run", "--network=none", "--ulimit=nofile=1024", "--ulimit=nproc=1024"]


class PodmanStore:
    """A podman with a storage of its own, so that the user's containers are left alone."""

    def __init__(self, folder: Path) -> None:
        self._command = [
            programs.require("podman", "compare with podman"),
            f"--runtime={programs.require('runc', 'compare with podman')}",
            "--cgroup-manager=cgroupfs",
            "--events-backend=none",
            *(f"--{name}={folder / name}" for name in ("root", "runroot", "tmpdir")),
        ]

    @classmethod
    @contextmanager
    def holding(cls, root_files: Path) -> Iterator[Self]:
        """Yield a store whose one image has the files in a tar archive."""
        # podman refuses a long path.
        with tempfile.TemporaryDirectory(prefix="agentenv-", ignore_cleanup_errors=True) as folder:
            self = cls(Path(folder))
            try:
                self.call("import", str(root_files), IMAGE)
                self.call(*RUN, "--rm", IMAGE, "true")
            except HostError as error:
                raise SetupError(str(error)) from error
            try:
                yield self
            finally:
                self.call("rm", "--all", "--force", "--time=0")
                self.call("rmi", "--all", "--force")

    def call(self, *arguments: str) -> str:
        return self.pipe(*arguments).decode(errors="replace")

    def pipe(self, *arguments: str, data: bytes = b"") -> bytes:
        """Run podman with `data` as its input, and return its output."""
        done = subprocess.run([*self._command, *arguments], input=data, capture_output=True)
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip()
            raise HostError(f"podman {arguments[0]} failed: {reason}")
        return done.stdout


class Podman(Subject):
    """A podman container for each episode, in which a step is `podman exec`."""

    def __init__(self, store: PodmanStore, image: str = IMAGE, workdir: str = "/opt") -> None:
        self._store, self._image, self._workdir, self.name = store, image, workdir, ""

    def reset(self) -> None:
        self.close()
        self.name = f"bench-{secrets.token_hex(6)}"
        options = "--detach", f"--name={self.name}", f"--workdir={self._workdir}"
        self._store.call(*RUN, *options, self._image, "sleep", "infinity")

    def step(self, command: str) -> str:
        return self._store.call("exec", self.name, "bash", "-c", command)

    def snapshot(self) -> str:
        """Commit the container, which saves its files and no process."""
        return self._store.call("commit", "--quiet", self.name)

    def close(self) -> None:
        name, self.name = self.name, ""
        if name:
            self._store.call("rm", "--force", "--time=0", name)


class SweRex(Subject):
    """SWE-ReX's shell on this host. A reset opens a new shell, and restores no file."""

    def __init__(self) -> None:
        if not find_spec("swerex"):
            raise SetupError("SWE-ReX is missing. Run: pip install 'agentenv-gym[bench]'")
        from swerex.runtime import abstract, local

        self._requests = abstract
        self._runtime = local.LocalRuntime(logger=logging.getLogger(__name__))
        self._loop = asyncio.new_event_loop()

    def reset(self) -> None:
        if self._runtime.sessions:
            ending = self._requests.CloseBashSessionRequest()
            self._loop.run_until_complete(self._runtime.close_session(ending))
        request = self._requests.CreateBashSessionRequest()
        self._loop.run_until_complete(self._runtime.create_session(request))

    def step(self, command: str) -> str:
        action = self._requests.BashAction(command=command)
        return str(self._loop.run_until_complete(self._runtime.run_in_session(action)).output)

    def close(self) -> None:
        self._loop.run_until_complete(self._runtime.close())
        self._loop.close()
