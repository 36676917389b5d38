"""The guest's process 1: it sets the machine up, then answers the host's requests in turn."""

import errno
import gc
import os
import signal
import subprocess
import time
from typing import NoReturn

from . import files, linux, mounts, processes
from . import protocol as wire
from .container import Container
from .link import Link
from .output import Capture, Pump
from .shell import Shell


def main() -> NoReturn:
    mounts.mount_machine()
    pump = Pump()
    agent = Agent(Container(), pump)
    link = Link(pump)
    # A collection writes to every object that it visits, and each such page grows a snapshot.
    gc.freeze()
    while True:
        request_id, request = link.receive()
        link.send(request_id, agent.answer(request))


class Agent:
    def __init__(self, container: Container, pump: Pump) -> None:
        self._container = container
        self._pump = pump
        self._shell = Shell(container, pump)

    def answer(self, request: wire.Message) -> wire.Message:
        try:
            return self._carry_out(request) or wire.Done()
        except OSError as error:
            return wire.Failure(error.errno or errno.EIO, error.strerror or str(error))
        except (ValueError, RecursionError, subprocess.SubprocessError) as error:
            return wire.Failure(errno.EINVAL, str(error))

    def _carry_out(self, request: wire.Message) -> wire.Message | None:
        match request:
            case wire.RunInShell(script, timeout, output_limit):
                return self._shell.run(script, timeout, output_limit)
            case wire.RunProcess():
                return self._run_process(request)
            case wire.Wake(time_ns, entropy):
                time.clock_settime_ns(time.CLOCK_REALTIME, time_ns)
                linux.reseed(entropy)
            case wire.Configure(workdir, env):
                self._container.workdir = workdir
                self._container.env.update(env)
                with self._container.files():
                    os.makedirs(workdir, exist_ok=True)
                self._shell.restart()
            case _:
                with self._container.files():
                    return self._handle_file(request)
        return None

    def _handle_file(self, request: wire.Message) -> wire.Message | None:
        absolute = self._container.absolute
        match request:
            case wire.ReadFile(path, offset, count):
                return files.read_file(absolute(path), offset, count)
            case wire.ListTree(path, limit):
                return files.list_tree(absolute(path), limit)
            case wire.WriteFile(path, offset, data, mode):
                files.write_file(absolute(path), offset, data, mode)
            case wire.MakeFolder(path, mode):
                files.make_folder(absolute(path), mode)
            case wire.Remove(path):
                files.remove(absolute(path))
            case _:
                raise ValueError(f"{type(request).__name__} is not a request")
        return None

    def _run_process(self, request: wire.RunProcess) -> wire.Output:
        capture = Capture(request.output_limit)
        pipe, writer = os.pipe()
        os.set_blocking(pipe, False)
        self._pump.route(pipe, capture)
        with open(writer, "wb", buffering=0):
            # Any user may then reopen it as /dev/stdout.
            os.fchmod(writer, 0o622)
            process = self._container.spawn(
                [self._container.find_shell(), "-c", request.script],
                cwd=self._container.absolute(request.cwd),
                output=writer,
                env=request.env,
                user=request.user,
            )
            with open(os.pidfd_open(process.pid), "rb", buffering=0) as exited:
                has_ended = self._pump.wait([exited.fileno()], time.monotonic() + request.timeout)
            self._pump.flush()
            # Jobs that it left running may go on writing, to no one.
            self._pump.route(pipe, Capture(0))
        if has_ended:
            return capture.take(processes.exit_code(process))
        processes.kill_tree(process.pid)
        processes.send(-process.pid, signal.SIGKILL)
        process.wait()
        return capture.take(None)
