"""`GuestClient`: the operations of a guest agent, for callers that block."""

import os
import shlex
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence

from agentenv_gym.errors import LimitExceeded
from agentenv_gym.guest import parts
from agentenv_gym.guest import protocol as wire
from agentenv_gym.guest.constants import MAIN
from agentenv_gym.guest.parts import Part
from agentenv_gym.guest.trees import exclusion, join
from agentenv_gym.host import event_loop
from agentenv_gym.sandbox.result import Ends, OutputFormat, Result, both_ends
from agentenv_gym.sandbox.vm import trees
from agentenv_gym.sandbox.vm.client import calls, commands, transfers
from agentenv_gym.sandbox.vm.client.calls import TREE_SECONDS, AgentHost, Reply
from agentenv_gym.sandbox.vm.client.inspection import Inspector
from agentenv_gym.sandbox.vm.client.streams import RunningScript
from agentenv_gym.sandbox.vm.client.transfers import CHUNK_BYTES, MAX_FILE_BYTES

Counters = wire.Counters
ContainerOptions = wire.Mount

_MAX_LISTED_ENTRIES = 50_000
_SERVICE_LOG_BYTES = 4000


class GuestClient:
    """The operations of an awake VM's guest agent, as typed methods. Any thread may call them.

    What fails inside a healthy guest raises `SandboxOSError`. After a `GuestError` or a `HostError`
    from the connection, the VM is lost.
    """

    def __init__(self, host: AgentHost) -> None:
        self._host = host
        self.inspector = Inspector(host)

    def service(self, name: str) -> "GuestClient":
        """Return the client of one of the VM's containers. A service has no shell."""
        return self if name == MAIN else GuestClient(calls.ServiceHost(self._host, name))

    # Scripts

    def run_in_shell(self, script: bytes, seconds: float, output_bytes: int) -> Result:
        """Run a script in the persistent shell."""
        output = OutputFormat(output_bytes)
        return event_loop.run(commands.run_in_shell(self._host, script, seconds, output))

    def run_process(
        self,
        script: bytes,
        seconds: float,
        output_bytes: int,
        *,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        user: str = "",
    ) -> Result:
        """Run a script in a shell of its own. An empty `cwd` or `user` means the container's."""
        # No shell can hold a NUL, and here one would mark a program's arguments.
        command = commands.Command(script.replace(b"\0", b""), cwd, env or {}, user)
        output = OutputFormat(output_bytes)
        return event_loop.run(commands.run(self._host, command, seconds, output))

    def run_program(self, argv: Sequence[str], seconds: float, output_bytes: int) -> Result:
        """Run a program without a shell."""
        command, output = commands.Command(commands.joined(argv)), OutputFormat(output_bytes)
        return event_loop.run(commands.run(self._host, command, seconds, output))

    def start(self, script: str) -> RunningScript:
        """Start a script whose output is read as it comes. It ends with the VM."""
        return RunningScript(self._host, commands.Command(script.encode()))

    def launch(
        self, argv: Sequence[str], seconds: float, output_bytes: int, *, is_init: bool, cwd: str
    ) -> Result:
        """Start a service, or process 1, and wait until it has exited or settled."""
        return event_loop.run(
            commands.launch(self._host, argv, seconds, output_bytes, is_init=is_init, cwd=cwd)
        )

    def serve(self, argv: Sequence[str], restart: str, *, is_read_only: bool) -> None:
        """Start process 1 of a service, under one of Docker's restart policies."""
        self._call(wire.Serve(commands.joined(argv), restart, is_read_only), wire.Done)

    def inspect(self) -> tuple[int | None, str]:
        """Return a service's exit code, if it has ended for good, and its new output."""
        reply = self._call(wire.Inspect(), wire.Output)
        log = Ends(reply.head, reply.tail, reply.total)
        result = OutputFormat(_SERVICE_LOG_BYTES).result(log, Ends(), 0, timed_out=False)
        return None if reply.exit_code < 0 else reply.exit_code, result.output

    def settle(self, seconds: float) -> None:
        """Wait until no container is at work, for at most this long."""
        self._call(wire.Settle(seconds), wire.Done, seconds)

    def has_commands(self) -> bool:
        """Tell whether a script or a process that a host has started is still running."""
        return self._understands(wire.Ping) and self._call(wire.Ping(), wire.Pong).has_commands

    # The container

    def mount_image(self, options: ContainerOptions) -> None:
        """Start the container, once the image is on its drive."""
        self._call(options, wire.Done, TREE_SECONDS)

    def freeze(self) -> None:
        """Stop the container's processes for good. Its files can still be read."""
        self._call(wire.Freeze(), wire.Done)

    def configure(
        self,
        *,
        workdir: str = "",
        env: Mapping[str, str] | None = None,
        user: str = "",
        bashrc_seconds: float = 0.0,
    ) -> None:
        """Change what processes start with, and start a new shell. What is empty stays as it was.

        With `bashrc_seconds`, shells read bash's start-up files. If those do not finish in that
        time, this raises an error with ETIMEDOUT, and shells start without them.
        """
        request = wire.Configure(workdir, dict(env or {}), user, bashrc_seconds)
        self._call(request, wire.Done, bashrc_seconds)

    def limit(self, *, memory_bytes: int, shm_bytes: int, is_shm_executable: bool) -> None:
        """Set the container's memory limit and the size of /dev/shm. Zero leaves one as it is."""
        self._call(wire.Limit(memory_bytes, shm_bytes, is_shm_executable), wire.Done)

    def set_aside(self, folder: str) -> None:
        """Keep a copy of a folder outside the container, for `seclude` to put back."""
        self._call(wire.SetAside(folder), wire.Done, TREE_SECONDS)

    def seclude(self, folders: Sequence[str], locked: Iterable[str] = ()) -> None:
        """Give later calls new folders at these paths, which running processes cannot reach.

        The folders in `locked` become read-only to running processes.
        """
        self._call(wire.Seclude(":".join(folders), "".join(f"{x}\0" for x in locked)), wire.Done)

    def rest(self, longest_sleep: float) -> bool:
        """Return False if a process is at work. Otherwise have the guest free its cold page cache.

        A process that sleeps for up to `longest_sleep` seconds counts as working.
        """
        return not self._call(wire.Rest(longest_sleep), wire.Activity).is_working

    def counters(self) -> Counters:
        """Return the kernel's evidence that processes have met the VM's limits, if it has any."""
        if not self._understands(wire.Count):
            return Counters()
        return self._call(wire.Count(), Counters)

    # Single files

    def read_file(self, path: str, limit: int = MAX_FILE_BYTES) -> bytes:
        return event_loop.run(transfers.read_file(self._host, path, limit))

    def read_ends(self, path: str, limit: int) -> bytes:
        """Return a file, or if it has more than `limit` bytes, its ends as text around a marker."""
        head, size = self._read_range(path, 0, limit)
        if size <= limit:
            return head
        tail, _ = self._read_range(path, size - limit // 2, limit // 2)
        return both_ends(head, tail, size, limit).encode()

    def write_file(self, path: str, data: bytes) -> None:
        event_loop.run(transfers.write_file(self._host, path, data))

    def make_folder(self, path: str, permissions: int) -> None:
        self._call(wire.MakeFolder(path, permissions), wire.Done)

    def remove(self, path: str) -> None:
        """Remove whatever is at a path, if anything."""
        self._call(wire.Remove(path), wire.Done)

    # File trees

    def list_tree(self, top: str, limit: int) -> list[Part]:
        """Return up to `limit` of the regular files and folders at `top`, without their data."""
        listing = self._call(wire.ListTree(top, limit), wire.Listing)
        return trees.parse_listing(listing.entries, limit)

    def read_tree(self, top: str, exclude: Sequence[str] = ()) -> Iterator[Part]:
        """Yield the folders, regular files and links at `top`. The stream may be endless.

        No path leads out of the tree, unless through one of its links.
        """
        if self._understands(wire.Pack):
            return self._read_batches(top, exclude)
        return map(trees.Checker().check, self._read_file_by_file(top, exclude))

    def write_tree(self, top: str, tree: Iterable[Part], owner: str = "") -> None:
        """Write a tree over what is at `top`. It belongs to `owner`, or else to root."""
        if not self._understands(wire.Unpack):
            self._write_file_by_file(top, tree)
            return
        for batch, _ in parts.batches(tree):
            if batch:
                self._call(wire.Unpack(top, batch, owner), wire.Done, TREE_SECONDS)

    def write_volume(self, name: str, tree: Iterable[Part]) -> None:
        """Write a tree outside all containers, for some of them to mount."""
        for batch, _ in parts.batches(tree):
            self._call(wire.Unpack(name, batch, "", is_volume=True), wire.Done, TREE_SECONDS)

    def upload(self, top: str, tree: Iterable[Part]) -> None:
        """Write a tree that may be large, without filling the guest's page cache."""
        event_loop.run(transfers.upload(self._host, tree, top))

    def _read_range(self, path: str, start: int, count: int) -> tuple[bytes, int]:
        """Return up to `count` bytes of a file, and its size."""
        data = b""
        while True:
            wanted = min(CHUNK_BYTES, count - len(data))
            chunk = self._call(wire.ReadFile(path, start + len(data), wanted), wire.Chunk)
            data += chunk.data[:wanted]
            if len(chunk.data) < wanted or len(data) >= min(count, chunk.file_size - start):
                return data, chunk.file_size

    def _read_batches(self, top: str, exclude: Sequence[str]) -> Iterator[Part]:
        reader = transfers.TreeReader(self._host, top, exclude)
        try:
            while not reader.has_ended:
                yield from event_loop.run(reader.read())
        finally:
            if not reader.has_ended:
                event_loop.call_soon(reader.call.cancel)

    def _read_file_by_file(self, top: str, exclude: Sequence[str]) -> Iterator[Part]:
        """Read a tree from an agent of protocol 1, which has no batches and lists no links."""
        entries, is_excluded = self.list_tree(top, _MAX_LISTED_ENTRIES + 1), exclusion(exclude)
        if len(entries) > _MAX_LISTED_ENTRIES:
            raise LimitExceeded(f"{top} holds more than {_MAX_LISTED_ENTRIES} files and folders")
        excluded: set[str] = set()
        for entry in entries:
            if entry.path and (is_excluded(entry.path) or os.path.dirname(entry.path) in excluded):
                excluded.add(entry.path)
            elif stat.S_ISDIR(entry.mode):
                yield entry._replace(size=0)
            else:
                for offset in range(0, max(1, entry.size), parts.BATCH_BYTES):
                    count = min(parts.BATCH_BYTES, entry.size - offset)
                    request = wire.ReadFile(join(top, entry.path), offset, count)
                    yield entry._replace(offset=offset, data=self._call(request, wire.Chunk).data)

    def _write_file_by_file(self, top: str, tree: Iterable[Part]) -> None:
        """Write a tree through an agent of protocol 1."""
        for part in tree:
            path, permissions = join(top, part.path), stat.S_IMODE(part.mode)
            if stat.S_ISDIR(part.mode):
                self.make_folder(path, permissions)
            elif stat.S_ISREG(part.mode):
                self._call(wire.WriteFile(path, part.offset, part.data, permissions), wire.Done)
            else:
                script = os.fsencode(shlex.join(["ln", "-sfn", "--", os.fsdecode(part.data), path]))
                self.run_process(script, TREE_SECONDS, 0, cwd="/", user="0")

    def _understands(self, request: type[wire.Message]) -> bool:
        return calls.understands(self._host, request)

    def _call(self, request: wire.Message, expected: type[Reply], seconds: float = 0) -> Reply:
        """Send a request that may take `seconds`, and return its reply."""
        return event_loop.run(calls.ask(self._host, request, expected, seconds))
