"""The persistent shell that steps run in, and the collecting of each step's output."""

import errno
import os
import subprocess
from dataclasses import replace

from .container import Container
from .deadlines import TimeLimit
from .output import Capture, Pump
from .protocol import Output
from .session import Session

_BASHRC_SECONDS_IN_A_STEP = 30.0


class Shell:
    """The persistent shell. It runs scripts in one process, and replaces that when it is gone."""

    def __init__(self, container: Container, pump: Pump) -> None:
        self._container = container
        self._pump = pump
        self._capture = Capture(0)
        self._session: Session | None = None
        self._reads_bashrc = False
        self._unused_pipe: int | None = None

    async def restart(self, bashrc_timeout: float) -> None:
        self._reads_bashrc = False
        if not (await self._start(bashrc_timeout)).is_alive() and bashrc_timeout:
            await self._start(0)
            raise OSError(errno.ETIMEDOUT, "bash's start-up files did not finish")
        self._reads_bashrc = bool(bashrc_timeout)

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None

    async def run(self, script: bytes, limit: TimeLimit, output_limit: int) -> Output:
        self._capture.limit = output_limit
        earlier = self._session
        self._pump.flush()
        control = self._container.control
        control.write("script", script)
        # A pipe that an earlier job holds is left to that job, so that it cannot disturb this step.
        pipe = self._unused_pipe or control.new_fifo("output", os.O_RDONLY)
        # With a writer of our own, the pipe has no end of file until the step is over.
        writer = control.open_writer("output")
        try:
            self._pump.route(pipe, self._capture)
            exit_code = await self._run_script(limit)
            self._pump.flush()
            output = self._capture.take(exit_code)
            if exit_code is None and self._session:
                # What the script writes while it dies must not show up in the next step.
                self._pump.route(pipe, Capture(0))
                await self._session.abort()
                self._pump.flush()
                self._pump.route(pipe, self._capture)
        finally:
            os.close(writer)
            self._unused_pipe = pipe if self._pump.take_back(pipe) else None
        if self._session and not self._session.is_alive():
            self.close()
        if self._session and earlier in (None, self._session):
            return output
        return replace(output, shell_exited=True)

    async def _run_script(self, limit: TimeLimit) -> int | None:
        if self._session and self._session.is_alive():
            exit_code = await self._session.run(limit)
            # The shell may have been on its way out, and then the script has not run.
            if self._session.is_alive() or self._session.has_read():
                return exit_code
        try:
            session = await self._start(_BASHRC_SECONDS_IN_A_STEP if self._reads_bashrc else 0)
            if self._reads_bashrc and not session.is_alive():
                self._capture.add(b"this shell starts without ~/.bashrc, which did not finish\n")
                session = await self._start(0)
            return await session.run(limit)
        except (OSError, subprocess.SubprocessError) as error:
            reason = getattr(error, "strerror", None) or error
            self._capture.add(f"cannot start a shell: {reason}\n".encode())
            return 127

    async def _start(self, bashrc_timeout: float) -> Session:
        self.close()
        self._session = Session(self._container, self._pump)
        await self._session.prepare(bashrc_timeout)
        return self._session
