"""What a back end provides. Each VM has a folder, which holds its files under fixed names."""

import signal
import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from agentenv_gym.errors import HostError
from agentenv_gym.host import cgroups, children
from agentenv_gym.network import Link
from agentenv_gym.storage.formats.sparse import Piece
from agentenv_gym.vmm.log import Log

MAX_MORE_IMAGES = 12
"""Each drive takes one of the few interrupt lines that a microVM has."""

MEMORY = "memory"
"""The memory that the VM starts from. It never changes, and is shared with the VM's siblings."""

DEVICES = "devices"
"""The state of the CPUs and devices that the VM starts from, in the VMM's own format."""

KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet loglevel=1 panic=-1 pci=off cryptomgr.notests"
    # Free memory goes back to the host in blocks of 128 KiB, and not only of 2 MiB.
    " page_reporting.page_reporting_order=5"
    # Collapsing pages into huge pages copies them, and a copy is not shared with sibling VMs.
    " transparent_hugepage=madvise"
)
CONTROL_TIMEOUT_SECONDS = 300.0

# What a VMM may use beyond the guest's own share. It is generous, since a VMM that is killed at its
# limit is reported as a fault of the host.
_SPARE_BYTES, _SPARE_CPUS, _SPARE_THREADS = 512 << 20, 1, 256


@dataclass(frozen=True)
class Shape:
    """A VM's virtual hardware."""

    vcpus: int
    memory_mib: int
    has_network: bool = False
    more_images: int = 0
    """How many drives it has for images besides its own, such as those of a task's services."""

    @property
    def drives(self) -> dict[str, str]:
        """The files that the guest sees as vda, vdb, vdc and so on."""
        more = {f"image{number + 1}": "read-only" for number in range(self.more_images)}
        return {"tools": "read-only", "image": "read-only", "disk": "writable"} | more

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib << 20


class Vmm(ABC):
    """One VMM process."""

    def __init__(self, folder: Path, shape: Shape) -> None:
        self._folder, self._shape = folder, shape
        self._resources = ExitStack()
        self._log: Log | None = None
        self._process: subprocess.Popen[bytes]

    @abstractmethod
    def connect(self) -> socket.socket:
        """Return a new connection to the agent. Pausing or saving may drop the earlier one."""

    @abstractmethod
    def pause(self) -> None: ...

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def saving(self, devices: Path) -> AbstractContextManager[Iterator[Piece]]:
        """Write a paused VM's devices to a file, flush its drives, and yield pages of its memory.

        They include all that changed since the last such block that ended without error.
        """

    @property
    def backlog_bytes(self) -> int:
        """How much memory the next save yields even if none changes. A restore resets it."""
        return 0

    @property
    def pid(self) -> int:
        return self._process.pid

    def host_fault(self) -> HostError | None:
        """Return an error if there is evidence that the VM was stopped from outside."""
        code = self._wait_for_exit(0.5)
        if code is None and _is_stopped(self.pid):
            return HostError(f"the VMM (process {self.pid}) was stopped by a signal")
        if not code:
            return None
        if code < 0:
            name = signal.strsignal(-code)
            return HostError(f"the VMM (process {self.pid}) was ended by signal {-code} ({name})")
        return HostError(f"the VMM (process {self.pid}) exited with {code}: {self.log()}")

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def log(self) -> str:
        """Return the end of what the VMM printed, which after a boot includes the console."""
        # The log only adds detail to another error, and another thread may be closing it.
        with suppress(OSError, ValueError):
            return self._log.tail() if self._log else ""
        return ""

    def close(self) -> None:
        self._resources.close()

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Release everything if the block fails, and add the VMM's log to the error."""
        try:
            yield
        except (OSError, HostError) as error:
            self.close()
            raise HostError(f"cannot start a VM: {error}. {self.log()}".strip()) from error
        except BaseException:
            self.close()
            raise

    def _launch(
        self,
        argv: Sequence[str | Path],
        pass_fds: Sequence[int] = (),
        confine: Callable[[], None] | None = None,
    ) -> None:
        memory, cpus = self._shape.memory_bytes + _SPARE_BYTES, self._shape.vcpus + _SPARE_CPUS
        limit = self._resources.enter_context(cgroups.limiting(memory, cpus, _SPARE_THREADS))
        self._log = self._resources.enter_context(closing(Log()))
        self._process = children.spawn(
            argv, cwd=self._folder, log=self._log.file, pass_fds=pass_fds, confine=confine
        )
        self._resources.callback(children.end, self._process)
        limit(self.pid)

    def _wait_for_exit(self, seconds: float) -> int | None:
        # A dying process closes its sockets a moment before it has an exit status.
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None


class Backend(Protocol):
    """A kind of VMM, such as Firecracker or QEMU, that can boot and restore VMs."""

    can_patch: bool
    """Whether `restore` can apply a `patch`: pages that replace those of the memory file."""

    runs_cpus_in_parallel: bool
    """Whether a guest with more CPUs gets more work done."""

    @property
    def kernel_arguments(self) -> str: ...

    def platform(self) -> dict[str, str]:
        """Return all that must be the same for a snapshot to be restored."""

    def boot(
        self, folder: Path, shape: Shape, kernel: Path, initramfs: Path, link: Link | None
    ) -> Vmm:
        """Start a VM whose memory is all zeros."""

    def restore(self, folder: Path, shape: Shape, link: Link | None, patch: Iterable[Piece]) -> Vmm:
        """Bring a saved VM back, paused."""


def _is_stopped(pid: int) -> bool:
    # A process that has exited has no entry in /proc.
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("T")
    return False
