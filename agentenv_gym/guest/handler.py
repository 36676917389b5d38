"""The requests that are about one container."""

import errno

from . import activity, files, inspection, loop, parts, streams, transfers, trees
from . import protocol as wire
from .calls import Call, cancelled
from .commands import Commands
from .container import Container
from .deadlines import TimeLimit
from .output import Pump
from .service import Service
from .shell import Shell
from .users import find_user

_WARM_CACHE_BYTES = 32 << 20

_ShellRequest = wire.RunInShell | wire.Configure | wire.Launch


class Handler:
    """Carries the host's requests out in one container. A service has no shell."""

    def __init__(self, container: Container, pump: Pump, *, has_shell: bool) -> None:
        self.container, self._pump, self._has_shell = container, pump, has_shell
        self._shell, self._is_shell_busy = Shell(container, pump), False
        self._commands = Commands(container, pump)
        self.streams = streams.Streams(container, self._commands)
        self._inspector = inspection.Inspector(container)
        self._service: Service | None = None
        self._inherited_cache = 0

    async def carry_out(self, call: Call, request: wire.Message) -> wire.Message | None:
        """Return the call's last reply. None stands for `Done`."""
        if isinstance(request, _ShellRequest):
            return await self._use_the_shell(call, request)
        if isinstance(request, streams.Request):
            return await self.streams.answer(call, request)
        if isinstance(request, inspection.Request):
            return await self._inspector.answer(call, request)
        match request:
            case wire.Run():
                return await self._commands.run(call, request)
            case wire.Start():
                self.streams.start(request)
            case wire.Connect():
                await self.streams.connect(call, request)
            case wire.Close(handle):
                await self.streams.close(handle)
            case wire.Pack():
                return await transfers.send_tree(call, self.container, request)
            case wire.Upload():
                await transfers.receive_tree(call, self.container, request)
            case wire.Limit(memory_bytes, shm_bytes, is_shm_executable):
                self.container.limit(memory_bytes, shm_bytes, is_shm_executable)
            case wire.SetAside(path):
                self.container.set_aside(path)
            case wire.Seclude(folders, locked):
                self.container.seclude(folders.split(":"), locked.split("\0")[:-1])
            case wire.Freeze():
                self.container.group.freeze()
            case wire.Serve():
                self._service = Service(self.container, self._pump, request)
            case wire.Inspect() if self._service:
                return self._service.inspect()
            case _:
                with self.container.files():
                    return self._handle_file(request)
        return None

    def has_commands(self) -> bool:
        return self._is_shell_busy or self._commands.running > 0

    def is_working(self, longest_sleep: float) -> bool:
        return self.has_commands() or activity.is_working(self.container, longest_sleep)

    def drop_cold_cache(self) -> None:
        group = self.container.group
        if (cold := group.cold_cache_bytes() - self._inherited_cache) > _WARM_CACHE_BYTES:
            group.drop_cache(cold)

    async def _use_the_shell(self, call: Call, request: _ShellRequest) -> wire.Message | None:
        """Carry out a request once the shell is free. An orphaned script may still have it."""
        if self._is_shell_busy:
            await loop.wait(until=lambda: not self._is_shell_busy or call.is_cancelled)
            if call.is_cancelled:
                raise cancelled()
        self._is_shell_busy = True
        try:
            match request:
                case wire.RunInShell(script, timeout, output_limit, asks_for_time):
                    limit = TimeLimit(call, timeout, asks_for_time)
                    return await self._shell.run(script, limit, output_limit)
                case wire.Launch():
                    if request.is_init:
                        self._shell.close()
                    return await self._commands.launch(request)
                case wire.Configure(workdir, env, user, bashrc_timeout):
                    self.container.configure(workdir, env, user)
                    if self._has_shell:
                        await self._shell.restart(bashrc_timeout)
                    # Up to here, the page cache is in a template, and all of its VMs share it.
                    self._inherited_cache = self.container.group.cold_cache_bytes()
                    return None
        finally:
            self._is_shell_busy = False

    def _handle_file(self, request: wire.Message) -> wire.Message | None:
        absolute = self.container.absolute
        match request:
            case wire.ReadFile(path, offset, count):
                return files.read_file(absolute(path), offset, count)
            case wire.ListTree(path, limit):
                return files.list_tree(absolute(path), limit)
            case wire.Unpack(path, batch, owner):
                account = find_user(owner) if owner else None
                ids = (account.uid, account.gid) if account else None
                trees.unpack(absolute(path), parts.decode(batch), ids)
            case wire.WriteFile(path, offset, data, mode):
                files.write_file(absolute(path), offset, data, mode)
            case wire.MakeFolder(path, mode):
                files.make_folder(absolute(path), mode)
            case wire.Remove(path):
                files.remove(absolute(path))
            case _:
                raise OSError(errno.ENOSYS, f"unknown request {type(request).__name__!r}")
        return None
