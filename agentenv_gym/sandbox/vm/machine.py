"""One running VM, and the decision of whose fault it is when it fails."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NoReturn, Self

from agentenv_gym import network
from agentenv_gym.errors import (
    AgentEnvError,
    GuestError,
    HostError,
    InvalidState,
    SetupError,
    host_errors,
)
from agentenv_gym.host import cpu, event_loop
from agentenv_gym.sandbox.vm.bundle import Bundle, Origin
from agentenv_gym.sandbox.vm.client import GuestClient, channel
from agentenv_gym.sandbox.vm.client.channel import Channel, ProtocolError
from agentenv_gym.sandbox.vm.files import VmFiles
from agentenv_gym.settings import NodeSettings, VmSettings
from agentenv_gym.storage.helper import Ranges
from agentenv_gym.storage.helper.waits import Fetches
from agentenv_gym.storage.local import scratch
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.vmm import open_backend
from agentenv_gym.vmm.interface import Backend, Shape, Vmm

Admit = Callable[[Shape], AbstractContextManager[object]]
"""Waits until the node has room for a VM of this shape. The VM starts inside its block."""

_BOOT_SECONDS = 600.0
# Less waiting than this is not worth asking the file helper about.
_NOTABLE_WAIT_SECONDS = 0.1


class Machine:
    """One VMM process, with its folder, its files, its network and the connection to its agent.

    It knows nothing of idling. Calls to its agent may overlap, and those that are open when it is
    paused go on when it wakes. Once the VM has failed, its resources are released, and every call
    raises the same `GuestError` or `HostError`. Its coroutines are for `host.event_loop`.
    """

    def __init__(self, cache: Cache) -> None:
        """Make the VM's folder. Use `boot` or `restore` to get a VM that runs."""
        self._folder = scratch.new_folder(cache.scratch_root, "vm")
        self._link: network.Link | None = None
        self._resources = ExitStack()
        self._resources.callback(scratch.remove, self._folder)
        self._release = weakref.finalize(self, _release, self._resources, os.getpid())
        self._failure: AgentEnvError | None = None
        self._vmm_lock = threading.RLock()
        self._needs_resume = self._was_uncached = False
        self._may_be_held = True
        self.channel: Channel
        self._files: VmFiles
        self.vmm: Vmm

    @classmethod
    def boot(
        cls, blank: Origin, node: NodeSettings, settings: VmSettings, kernel: Path, initramfs: Path
    ) -> Self:
        """Boot a kernel in a VM that has never run."""
        backend = open_backend(node)
        with cls._starting(blank, node, settings, backend) as self:
            self._adopt(backend.boot(self._folder, self.shape, kernel, initramfs, self._link))
            started = time.monotonic()
            try:
                self._greet(_BOOT_SECONDS)
            except (OSError, ProtocolError) as error:
                failure = SetupError(f"the guest did not boot ({error}). {self.vmm.log()}")
                raise self._host_fault(started) or failure from error
        return self

    @classmethod
    def restore(
        cls, origin: Origin, node: NodeSettings, settings: VmSettings, admit: Admit = nullcontext
    ) -> Self:
        """Start a VM from where it was saved."""
        backend = open_backend(node)
        with cls._starting(origin, node, settings, backend, admit) as self:
            self._adopt(backend.restore(self._folder, self.shape, self._link, self._files.patch()))
            self._needs_resume = True
            try:
                self.wake()
            except GuestError as error:
                # It was well when it was saved, and no policy has touched it since.
                raise HostError(f"a restored VM did not wake: {error}") from error
        return self

    @property
    def guest(self) -> GuestClient:
        # A kept client would form a cycle, and a VM must end as soon as nothing refers to it.
        return GuestClient(self)

    @property
    def shape(self) -> Shape:
        return self._files.manifest.shape

    @property
    def is_awake(self) -> bool:
        return not (self._needs_resume or self._may_be_held or self._failure)

    @property
    def has_failed(self) -> bool:
        return isinstance(self._failure, GuestError | HostError)

    def seems_well(self) -> bool:
        """Tell whether the VMM, the files and the network work, without waking the guest."""
        network_fault = self._link and self._link.fault()
        return not (self.vmm.has_exited() or self._files.views.fault() or network_fault)

    async def waited_since(self, since: float) -> float:
        """Return for how many seconds, since a monotonic time, the VM has waited for its files."""
        if (elapsed := time.monotonic() - since) <= _NOTABLE_WAIT_SECONDS:
            return 0.0
        try:
            return await event_loop.in_thread(partial(self._files.views.waited, elapsed))
        except HostError as error:
            await self.fail(error, since)

    def fetches_since(self, since: float) -> Fetches:
        """Return how long the VM has waited for a store or a registry, since a monotonic time."""
        return self._files.views.fetches(time.monotonic() - since)

    def queued_seconds(self) -> float:
        """Return how long the VM has waited for a CPU, since it was started."""
        return cpu.queued_seconds(self.vmm.pid)

    def refused_names(self) -> int:
        """Return how many of the guest's DNS queries its allow-list has turned down."""
        return self._link.refused_names() if self._link else 0

    def touched(self) -> dict[str, Ranges]:
        """Return the ranges of its memory and drives that the VM has read."""
        return self._files.views.touched()

    def uncache(self) -> None:
        """Give back the host's page cache that serves this VM alone, the first time only.

        A start reads much that is never read again. What is read later, each step needs.
        """
        if not self._was_uncached:
            self._was_uncached = True
            self._files.uncache()

    async def check_host_after_script(self, since: float, *, timed_out: bool) -> None:
        """Fail the VM if a stalled store made a script time out, or if its network was killed."""
        stall = await event_loop.in_thread(partial(self._stall, since)) if timed_out else None
        if fault := stall or (self._link.fault() if self._link else None):
            await self.fail(fault, since)

    async def fail(self, cause: Exception, since: float) -> NoReturn:
        """End the VM over a call that began at a monotonic time, and raise."""
        await event_loop.in_thread(partial(self._fail, cause, since))

    def pause(self) -> None:
        with self._failing_on_error():
            self._may_be_held = True
            event_loop.run(self.channel.hold())
            with self._vmm_lock:
                self._needs_resume = True
                self.vmm.pause()

    def wake(self) -> None:
        """Resume the VM and reconnect, as far as needed: Ctrl-C may have left it halfway."""
        with self._failing_on_error():
            if self._needs_resume:
                with self._vmm_lock:
                    self.vmm.resume()
                    self._needs_resume = False
            if self._may_be_held:
                self._greet(channel.SILENCE_SECONDS)

    def save(
        self,
        folder: Path,
        labels: dict[str, str] | None = None,
        attachments: Mapping[str, bytes] | None = None,
    ) -> Bundle:
        """Pause the VM and write it to an empty folder. If writing fails, the VM is unharmed."""
        self.pause()
        contents = labels or {}, attachments or {}, self.channel.shell_seconds
        try:
            with self._vmm_lock, host_errors("take a snapshot"):
                return self._files.save(self.vmm, folder, *contents)
        except HostError as error:
            if self._failure or self.vmm.has_exited() or self._files.views.fault():
                self._fail(error, time.monotonic())
            if self._files.is_host_disk_full():
                # QEMU says no more than that there was an I/O error.
                raise HostError(
                    f"cannot take a snapshot: No space left in {folder}. Free some, or move "
                    "cache_dir to a larger disk."
                ) from error
            raise

    def close(self) -> None:
        self._failure = InvalidState("the sandbox is closed")
        self._release()

    @classmethod
    @contextmanager
    def _starting(
        cls,
        origin: Origin,
        node: NodeSettings,
        settings: VmSettings,
        backend: Backend,
        admit: Admit = nullcontext,
    ) -> Iterator[Self]:
        """Yield a machine that has all but its VMM. If the block fails, all of it is released."""
        cache = Cache.of(node)
        with host_errors("start a VM"), ExitStack() as undo:
            self = cls(cache)
            undo.callback(self.close)
            manifest = origin.lay_out(self._folder)
            manifest.check_compatible(backend.platform())
            with admit(manifest.shape):
                self._files = VmFiles(
                    cache, self._folder, manifest, self._resources, backend.can_patch
                )
                if manifest.shape.has_network:
                    link = network.attach(settings, self._folder)
                    self._link = self._resources.enter_context(link)
                yield self
            undo.pop_all()

    def _adopt(self, vmm: Vmm) -> None:
        self.vmm, manifest = vmm, self._files.manifest
        self._resources.callback(vmm.close)
        queued = partial(cpu.queued_seconds, vmm.pid)
        views = self._files.views
        self.channel = Channel(manifest.guest_protocol, queued, views.fault, views.waited)
        self.channel.shell_seconds = manifest.shell_seconds
        self._resources.callback(event_loop.call_soon, self.channel.close)

    def _greet(self, seconds: float) -> None:
        """Connect to the agent, and give it the time. A new VM gets fresh entropy too."""
        started, waited = time.monotonic(), 0.0
        while event_loop.run(self.channel.is_held()):
            try:
                with self._vmm_lock:
                    connection = self.vmm.connect()
                left = started + seconds + waited - time.monotonic()
                event_loop.run(self.channel.resume(connection, left))
                break
            except (ConnectionError, TimeoutError):
                # The agent may not listen yet, or the guest may still be dropping old connections.
                if self.vmm.has_exited() or self._files.views.fault():
                    raise
                elapsed = time.monotonic() - started
                waited = min(self._files.views.waited(elapsed), channel.MAX_CREDIT_SECONDS)
                if elapsed - waited > seconds:
                    raise
                time.sleep(0.01)
        self._may_be_held = False

    @contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        if self._failure:
            raise type(self._failure)(*self._failure.args)
        started = time.monotonic()
        try:
            yield
        except (OSError, ProtocolError) as error:
            self._fail(error, started)

    def _host_fault(self, since: float) -> HostError | None:
        """Return the evidence, if there is any, that the fault lies outside the guest."""
        # The helper comes first, since a VMM dies of SIGBUS when its memory cannot be served.
        fault = self._files.views.fault() or self.vmm.host_fault() or self._stall(since)
        return fault or (self._link.fault() if self._link else None)

    def _stall(self, since: float) -> HostError | None:
        """Return an error if a store has kept the guest waiting since a monotonic time."""
        return self._files.views.stall(time.monotonic() - since)

    def _fail(self, cause: Exception, since: float) -> NoReturn:
        """End the VM and raise. The guest is blamed, unless the host has evidence otherwise."""
        with self._vmm_lock:
            if self._failure is None:
                failure = self._host_fault(since) or _error_for(cause)
                if isinstance(failure, HostError) and self._files.has_filled_the_host_disk():
                    failure = GuestError(f"the guest filled the host's disk ({failure})")
                # Another thread may have closed the VM meanwhile.
                self._failure = self._failure or failure
                self._release()
        raise type(self._failure)(*self._failure.args) from cause


def _error_for(cause: Exception) -> GuestError | HostError:
    match cause:
        case ProtocolError():
            return GuestError(f"the guest sent {cause}")
        case HostError():
            return cause
        case TimeoutError():
            return GuestError(
                f"the guest did not answer for {channel.SILENCE_SECONDS:g} s. It may be out of "
                "memory: raise memory_mib."
            )
        # A VMM that has exited takes its sockets with it.
        case ConnectionError() | FileNotFoundError():
            return GuestError("the guest crashed")
    return HostError(f"cannot reach the VM: {cause}")


def _release(resources: ExitStack, owner: int) -> None:
    # A forked process has copies of these objects, and must leave its parent's VM alone.
    if os.getpid() == owner:
        resources.close()
