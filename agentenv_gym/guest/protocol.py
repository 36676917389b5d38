"""What the host and the guest agent say to each other.

The host begins a call with a request, under an id of its own choice. The agent answers each
message once, under the same id, and says nothing unasked. Some replies, such as `Overdue`, leave
the call open, and the host then sends a follow-up. So a call never has more than one message on its
way, and that is all the flow control there is. From version 3 on, many calls may be open at once.

A snapshot holds a running agent, so the host must go on speaking every released version. A new
version therefore only adds messages, and fields with defaults at the end of a message. Each says
which version added it.
"""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from .constants import DOCKER_CAPABILITIES, HOSTNAME

VERSION = 3

PARTIAL_BYTES = 256 << 10
"""The least that a `Partial` holds."""

T = TypeVar("T")


def _added_in(version: int, default: T) -> T:
    return dataclasses.field(default=default, metadata={"added_in": version})


@dataclass(frozen=True)
class Message:
    """A request or a reply. Fields are scalars, or maps of text to text."""

    ADDED_IN: ClassVar[int] = 1


# The connection


@dataclass(frozen=True)
class Wake(Message):
    """Set the clock, and end a `Hold`.

    Only a new VM gets `entropy`, which reseeds the kernel's random generator. The calls that were
    open in its snapshot get no reply, since they were another host's. Their commands go on.
    """

    time_ns: int
    entropy: bytes


@dataclass(frozen=True)
class Hold(Message):
    """Reply, and then send nothing until `Wake`, so that a snapshot cuts no frame in two."""

    ADDED_IN = 3


@dataclass(frozen=True)
class Cancel(Message):
    """End another call and its command. If that call is owed a reply, it still gets one."""

    ADDED_IN = 3

    call_id: int


@dataclass(frozen=True)
class Ping(Message):
    """Ask for a `Pong`, which shows that the agent is alive."""

    ADDED_IN = 3


# The container


@dataclass(frozen=True)
class Mount(Message):
    """Start the container, now that the image is on its drive."""

    image: int = _added_in(3, 0)
    """The number of its image's drive."""
    hostname: str = _added_in(3, HOSTNAME)
    hosts: str = _added_in(3, "")
    """Lines for /etc/hosts, in place of the one that names the VM itself."""
    capabilities: str = _added_in(3, DOCKER_CAPABILITIES)
    is_privileged: bool = _added_in(3, False)
    can_gain_privileges: bool = _added_in(3, True)
    keeps_input_open: bool = _added_in(3, False)
    """Whether process 1 waits for input for ever, and does not find its end."""
    network_of: str = _added_in(3, "")
    """The container whose network it has, which may be itself. Empty means the VM's network."""
    addresses: dict[str, str] = dataclasses.field(default_factory=dict, metadata={"added_in": 3})
    """Its address in each network that it joins, with "internal" for one that leads nowhere."""
    volumes: dict[str, str] = dataclasses.field(default_factory=dict, metadata={"added_in": 3})
    """What to mount at each path, in order: `KIND:rw:SOURCE` or `KIND:ro:SOURCE`.

    The source of a `bind` or a `volume` is a path among the VM's volumes. An empty `volume` first
    gets what the image has at its place. The source of a `tmpfs` is its options.
    """


@dataclass(frozen=True)
class InService(Message):
    """Carry out the request in a frame in another container than the main one."""

    ADDED_IN = 3

    name: str
    frame: bytes


@dataclass(frozen=True)
class Serve(Message):
    """Start process 1, and reply at once. Each argument ends with a NUL."""

    ADDED_IN = 3

    command: bytes
    restart: str
    """A restart policy of Docker's: "no", "always", "on-failure" or "on-failure:COUNT"."""
    is_read_only: bool
    """Whether the container's own files, unlike its volumes, become read-only first."""


@dataclass(frozen=True)
class Inspect(Message):
    """Ask for the new `Output` of what `Serve` started. While that runs, its exit code is -1."""

    ADDED_IN = 3


@dataclass(frozen=True)
class Settle(Message):
    """Reply once no container is at work, or after `timeout`."""

    ADDED_IN = 3

    timeout: float


@dataclass(frozen=True)
class Freeze(Message):
    """Stop the container's processes for good. Its files can still be read."""

    ADDED_IN = 3


@dataclass(frozen=True)
class Configure(Message):
    """Change what processes start with, and start a new shell. What is empty stays as it was.

    With `bashrc_timeout`, this and later shells read bash's start-up files. If those do not finish
    in time, the reply is a `Failure` with ETIMEDOUT, and shells start without them.
    """

    workdir: str = ""
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    user: str = ""
    bashrc_timeout: float = _added_in(2, 0.0)


@dataclass(frozen=True)
class Limit(Message):
    """Set the container's memory limit and the size of /dev/shm. Zero leaves one as it is."""

    ADDED_IN = 2

    memory_bytes: int
    shm_bytes: int
    is_shm_executable: bool


@dataclass(frozen=True)
class Launch(Message):
    """Start a service, and reply when it has exited or settled. Each argument ends with a NUL.

    With `is_init`, all processes are ended first, and the service becomes process 1. An empty
    command then means the built-in one, which only reaps orphans.
    """

    command: bytes
    timeout: float
    output_limit: int
    is_init: bool = _added_in(2, False)
    cwd: str = _added_in(2, "")


@dataclass(frozen=True)
class SetAside(Message):
    """Keep a copy of a folder outside the container, for `Seclude` to put back."""

    ADDED_IN = 2

    path: str


@dataclass(frozen=True)
class Seclude(Message):
    """Give later requests new folders, separated by colons, that running processes cannot reach.

    Each holds what was set aside for it, or nothing.
    """

    folders: str
    locked: str = _added_in(3, "")
    """Folders that become read-only to running processes. Each ends with a NUL."""


@dataclass(frozen=True)
class Rest(Message):
    """Say whether anything is at work. If nothing is, free the cold part of the page cache."""

    longest_sleep: float


@dataclass(frozen=True)
class Count(Message):
    """Ask for the `Counters`."""

    ADDED_IN = 2


# Commands


@dataclass(frozen=True)
class RunInShell(Message):
    """Run a script in the persistent shell."""

    script: bytes
    timeout: float
    output_limit: int
    asks_for_time: bool = _added_in(2, False)


@dataclass(frozen=True)
class RunProcess(Message):
    """Run a script in a shell of its own. From version 3 on, `Run` takes its place."""

    script: bytes
    cwd: str
    env: dict[str, str]
    user: str
    timeout: float
    output_limit: int
    asks_for_time: bool = _added_in(2, False)


@dataclass(frozen=True)
class Run(Message):
    """Run a command to its end. The last reply is `Finished`, after any `Partial` and `Overdue`.

    While the agent has less than `input_size` bytes of input, it replies `Done`, and the host sends
    the next piece in a `Continue`.
    """

    ADDED_IN = 3

    command: bytes
    """A program and its arguments, each ended by a NUL. Without a NUL it is a shell script."""
    cwd: str
    env: dict[str, str]
    user: str
    """As with `cwd`, empty means the container's."""
    timeout: float
    output_limit: int
    is_separate: bool
    input: bytes
    input_size: int


@dataclass(frozen=True)
class Extend(Message):
    """The follow-up to `Overdue`: more time for the script. Zero ends it."""

    ADDED_IN = 2

    seconds: float


@dataclass(frozen=True)
class Continue(Message):
    """The follow-up that asks for the next reply, and may carry the next piece of data."""

    ADDED_IN = 3

    data: bytes = b""


# Streams: processes and TCP connections that outlast a call. The host picks each one's `handle`.


@dataclass(frozen=True)
class Start(Message):
    """Start a command, as `Run` takes it. With `rows` and `columns`, it has a terminal."""

    ADDED_IN = 3

    handle: int
    command: bytes
    cwd: str
    env: dict[str, str]
    user: str
    rows: int
    columns: int


@dataclass(frozen=True)
class Connect(Message):
    """Open a connection to one of the guest's own TCP ports."""

    ADDED_IN = 3

    handle: int
    port: int


@dataclass(frozen=True)
class Attach(Message):
    """Find a process. The reply is an empty `Data`, which says how far it has been read."""

    ADDED_IN = 3

    handle: int


@dataclass(frozen=True)
class Read(Message):
    """Wait for `Data`. If `offset` shows that the host missed the last piece, that comes again."""

    ADDED_IN = 3

    handle: int
    offset: int
    timeout: float


@dataclass(frozen=True)
class Write(Message):
    """Reply once the stream has taken all of the data."""

    ADDED_IN = 3

    handle: int
    data: bytes


@dataclass(frozen=True)
class CloseInput(Message):
    ADDED_IN = 3

    handle: int


@dataclass(frozen=True)
class Resize(Message):
    ADDED_IN = 3

    handle: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Signal(Message):
    """Send a signal to the process's group."""

    ADDED_IN = 3

    handle: int
    number: int


@dataclass(frozen=True)
class Wait(Message):
    """Wait until the process has `Exited`."""

    ADDED_IN = 3

    handle: int
    timeout: float


@dataclass(frozen=True)
class Close(Message):
    """Forget a stream, if it is known. A process that still runs is killed with its children."""

    ADDED_IN = 3

    handle: int


# Files


@dataclass(frozen=True)
class ReadFile(Message):
    path: str
    offset: int
    count: int


@dataclass(frozen=True)
class WriteFile(Message):
    """At offset 0, create or empty the file first. A negative `mode` leaves the mode alone."""

    path: str
    offset: int
    data: bytes
    mode: int


@dataclass(frozen=True)
class MakeFolder(Message):
    path: str
    mode: int


@dataclass(frozen=True)
class Remove(Message):
    """Remove whatever is at `path`, if anything."""

    path: str


@dataclass(frozen=True)
class ListTree(Message):
    """List the regular files and folders from `path` down, parents first, `limit` at most."""

    path: str
    limit: int


@dataclass(frozen=True)
class Pack(Message):
    """Begin to read the file or folder at `path`. The reply is the first `Batch` of its parts."""

    ADDED_IN = 2

    path: str
    exclude: str
    """Patterns as `tar --exclude` takes them, each ended by a NUL."""
    is_download: bool = _added_in(3, False)
    """Whether to follow a link at `path`, and to fail if there is no file or folder."""


@dataclass(frozen=True)
class PackMore(Message):
    """The follow-up to a `Batch` that is not the last."""

    ADDED_IN = 2


@dataclass(frozen=True)
class Unpack(Message):
    """Write a batch of parts under `path`. They belong to `owner`, or else to root."""

    ADDED_IN = 2

    path: str
    parts: bytes
    owner: str
    is_volume: bool = _added_in(3, False)
    """Whether `path` is among the VM's volumes, outside all containers."""


@dataclass(frozen=True)
class Upload(Message):
    """Write a tree at `path`. Unlike `Unpack`, it replaces no folder by a file.

    Each `Done` is followed by a `Continue` with a batch of parts. An empty one ends the call.
    """

    ADDED_IN = 3

    path: str


# Inspection. In a list of paths, each ends with a NUL.


@dataclass(frozen=True)
class SaveBaseline(Message):
    """Remember the container's files as they are, for the next three requests."""

    ADDED_IN = 3


@dataclass(frozen=True)
class ListChanges(Message):
    """Ask for `Rows` of what differs from the baseline, as `guest.baseline.Change` has them."""

    ADDED_IN = 3

    path: str


@dataclass(frozen=True)
class ReadOriginal(Message):
    """Ask for a `Chunk` of a file as the baseline has it. ENODATA means that it was not kept."""

    ADDED_IN = 3

    path: str
    offset: int
    count: int


@dataclass(frozen=True)
class Revert(Message):
    """Remove what was added, and put the other entries back as the baseline has them.

    The `Rows` name the files whose data was not kept. They are left full of zeros.
    """

    ADDED_IN = 3

    added: bytes
    others: bytes


@dataclass(frozen=True)
class Digest(Message):
    """Ask for `Rows` with each file's SHA-256, which is empty where there is no regular file."""

    ADDED_IN = 3

    paths: bytes


@dataclass(frozen=True)
class Resolve(Message):
    """Ask for `Rows` with where each path leads. Links in /dev, /proc and /sys are not followed."""

    ADDED_IN = 3

    paths: bytes


@dataclass(frozen=True)
class StartTrace(Message):
    """Record the paths that later processes use."""

    ADDED_IN = 3


@dataclass(frozen=True)
class EndTrace(Message):
    """Ask for those as `Rows` of `guest.tracing.Use`."""

    ADDED_IN = 3


@dataclass(frozen=True)
class StartWatch(Message):
    """Record what the running processes, and their descendants, write from now on."""

    ADDED_IN = 3


@dataclass(frozen=True)
class EndWatch(Message):
    """End all of the container's processes, and ask for `Rows` of `guest.watching.Write`."""

    ADDED_IN = 3


# Replies


@dataclass(frozen=True)
class Done(Message):
    pass


@dataclass(frozen=True)
class Pong(Message):
    ADDED_IN = 3

    has_commands: bool
    """Whether a script or a process that a host started is still running."""


@dataclass(frozen=True)
class Overdue(Message):
    """The reply when a script has used up its time, and may ask for more. It is still running."""

    ADDED_IN = 2


@dataclass(frozen=True)
class Partial(Message):
    """The beginning of a long output, which the agent then forgets."""

    ADDED_IN = 3

    is_stderr: bool
    data: bytes


@dataclass(frozen=True)
class Finished(Message):
    """How a `Run` ended. For each stream it has both ends, less what was sent as `Partial`."""

    ADDED_IN = 3

    stdout_head: bytes
    stdout_tail: bytes
    stdout_total: int
    stderr_head: bytes
    stderr_tail: bytes
    stderr_total: int
    exit_code: int
    timed_out: bool


@dataclass(frozen=True)
class Data(Message):
    """The next piece of a stream, which is empty at its end, and the offset after that piece."""

    ADDED_IN = 3

    data: bytes
    offset: int


@dataclass(frozen=True)
class Exited(Message):
    ADDED_IN = 3

    exit_code: int


@dataclass(frozen=True)
class Activity(Message):
    """The reply to `Rest`."""

    is_working: bool


@dataclass(frozen=True)
class Output(Message):
    """How a script ended, and both ends of the `total` bytes that it wrote."""

    head: bytes
    tail: bytes
    total: int
    exit_code: int
    timed_out: bool
    shell_exited: bool = _added_in(2, False)


@dataclass(frozen=True)
class Batch(Message):
    """Some parts of a file tree, in the format of `guest.parts`."""

    ADDED_IN = 2

    parts: bytes
    is_last: bool


@dataclass(frozen=True)
class Rows(Message):
    """Whole rows of a table, with a NUL after each field. A `Continue` asks for more."""

    ADDED_IN = 3

    fields: bytes
    is_last: bool


@dataclass(frozen=True)
class Counters(Message):
    """The kernel's evidence, since boot, that processes have met one of the VM's limits."""

    ADDED_IN = 2

    unroutable_packets: int = 0
    sent_packets: int = 0
    rejected_packets: int = 0
    out_of_memory_kills: int = 0
    is_disk_full: bool = False


@dataclass(frozen=True)
class Chunk(Message):
    """The reply to `ReadFile`."""

    data: bytes
    file_size: int


@dataclass(frozen=True)
class Listing(Message):
    """The reply to `ListTree`: `<st_mode> <size> <relative path>` and a NUL for each entry."""

    entries: bytes


@dataclass(frozen=True)
class Failure(Message):
    """The reply to a request that failed. ENOSYS means that the agent does not know it."""

    errno: int
    reason: str
