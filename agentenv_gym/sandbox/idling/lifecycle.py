"""The state machine that moves one sandbox between running, paused and suspended."""

import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agentenv_gym.errors import HostError, InvalidState, host_errors
from agentenv_gym.host import event_loop, interrupts, metrics
from agentenv_gym.host.event_loop import Pool
from agentenv_gym.sandbox.idling import memory_budget, node_table
from agentenv_gym.sandbox.idling.states import MOVES, State
from agentenv_gym.sandbox.vm.bundle import Bundle, Origin
from agentenv_gym.sandbox.vm.machine import Machine
from agentenv_gym.settings import NodeSettings, VmSettings
from agentenv_gym.storage.local import blobs, scratch
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.vmm.interface import Shape

_MAX_BACKLOG_BYTES = 64 << 20


class _Suspension(NamedTuple):
    """The snapshot that holds a suspended sandbox, and the function that deletes it."""

    bundle: Bundle
    discard: Callable[[], object]


class Lifecycle:
    """The owner of one sandbox's state, and of the `Machine` that the sandbox has at the moment.

    Callers get the machine from `using`, which wakes it, and any number may use it at once. Waking,
    pausing and saving take turns under the VM lock. The state lock is taken after it, and held only
    while the state changes, so `close` and `retire` can end a sandbox whatever others do with it.
    """

    def __init__(
        self,
        origin: Origin | Machine,
        node: NodeSettings,
        settings: VmSettings,
        *,
        is_standby: bool = False,
    ) -> None:
        """Start a VM, or take over a machine from `hand_over`.

        A standby is paused at once, and waits for `claim`.
        """
        self.node, self.settings = node, settings
        self._cache, self._owner = Cache.of(node), os.getpid()
        self._vm_lock, self._state_lock = threading.RLock(), threading.RLock()
        self._state = State.STARTING
        self._suspension: _Suspension | None = None
        self._uses: set[object] = set()
        with host_errors("start a VM"):
            self.row = node_table.RowWriter(self._cache)
        self._remove_row = weakref.finalize(self, self.row.remove)
        with ExitStack() as undo:
            undo.callback(self._remove_row)
            self._machine = (
                origin
                if isinstance(origin, Machine)
                else self._restore(origin, is_spare=is_standby)
            )
            if is_standby:
                self._machine.pause()
            self._move_to(State.STANDBY if is_standby else State.RUNNING)
            undo.pop_all()
        self._note_use()

    @property
    def state(self) -> State:
        return self._state

    @property
    def last_used(self) -> float:
        """The monotonic time at which the last use ended. Pausing and suspending do not count."""
        return self._last_used

    @property
    def shape(self) -> Shape:
        return self._machine.shape

    def is_idle_since(self, moment: float) -> bool:
        return not self._uses and self._last_used < moment

    @contextmanager
    def using(self) -> Iterator[Machine]:
        """Yield the VM, awake. Until the block ends it is paused only for snapshots."""
        with self._in_use():
            yield self._awake_machine()

    @asynccontextmanager
    async def using_on_the_loop(self) -> AsyncIterator[Machine]:
        """Do as `using` does, for a coroutine on `host.event_loop`."""
        with self._in_use():
            machine = self._machine_if_awake()
            yield machine or await event_loop.in_thread(self._awake_machine, Pool.STATE_CHANGES)

    def touch(self) -> None:
        """Count as just used, so that the timers and the memory budget turn to others first."""
        self._note_use()

    @contextmanager
    def if_unused_since(self, moment: float) -> Iterator[Machine | None]:
        """Yield the VM as it is, or None if it is in use or was used after a monotonic time."""
        if not self._vm_lock.acquire(blocking=False):
            yield None
            return
        try:
            with self._holding_the_vm():
                yield self._machine if not self._uses and self._last_used <= moment else None
        finally:
            self._vm_lock.release()

    @contextmanager
    def saved(
        self, labels: dict[str, str] | None = None, attachments: Mapping[str, bytes] | None = None
    ) -> Iterator[Bundle]:
        """Save the VM to a folder that lasts as long as the block. The VM runs on meanwhile."""
        with host_errors("take a snapshot"), self._cache.temporary_folder() as folder:
            with self._in_use(), self._holding_the_vm():
                bundle = self._save(folder, labels, attachments)
            yield bundle

    @contextmanager
    def warming_up(self) -> Iterator[Machine]:
        """Yield a standby's machine, awake. It is paused again afterwards, and stays a standby."""
        with self._holding_the_vm():
            self._machine.wake()
            try:
                yield self._machine
            finally:
                self._machine.pause()

    def claim(self) -> bool:
        """Make a standby an ordinary paused sandbox. Return False if it has ended meanwhile."""
        with self._vm_lock:
            if self._state is not State.STANDBY or not self._machine.seems_well():
                return False
            self._note_use()
            self._move_to(State.PAUSED)
            return True

    def pause(self) -> None:
        """Stop the VM's CPUs, unless a call is waiting for them."""
        with self._holding_the_vm():
            # A lost machine raises its error.
            if self._state in (State.RUNNING, State.LOST) and not self._uses:
                self._machine.pause()
                self._move_to(State.PAUSED)
                self._drop_page_cache(self._machine.uncache)

    def suspend(self) -> None:
        """Save the VM and end its VMM, unless a call needs it. If saving fails, the VM runs on."""
        with self._holding_the_vm():
            if self._state is not State.SUSPENDED and not self._uses:
                folder = self._suspend(self._machine.close)
                self._drop_page_cache(partial(blobs.uncache, folder))

    def hand_over(self) -> Machine | None:
        """Suspend the sandbox, but return its machine, awake, in place of ending it.

        The machine is then a fork that took no restore. There is none while a call needs it.
        """
        with self._holding_the_vm():
            self._wake()
            if self._uses:
                return None
            self._suspend(self._machine.wake)
            return self._machine

    def retire(self) -> None:
        """Refuse all further use, but leave ending the VMM, which takes a while, to `close`."""
        with self._state_lock:
            before, self._state = self._state, State.CLOSED
            # The row stays as it was, since the VMM still holds its memory.
            if before is not State.CLOSED:
                self._write_row(before, is_spare=True)

    def close(self) -> None:
        """End the VM at once, even while another thread is using it."""
        # In a forked process the lock may be held for ever, by a thread that is not there.
        with self._state_lock if os.getpid() == self._owner else nullcontext():
            self._state = State.CLOSED
        self._machine.close()
        if suspension := self._suspension:
            suspension.discard()
        self._remove_row()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Count one more use. It must begin before the VM lock is taken to look at the state."""
        self._check_owner()
        use = object()
        try:
            self._uses.add(use)
            self.row.mark(is_in_use=True)
            yield
        finally:
            self._uses.discard(use)
            self._note_use()
            self._note_failure()

    @contextmanager
    def _holding_the_vm(self) -> Iterator[None]:
        """Take the VM lock of a sandbox that is open, and note if its VM fails during the block."""
        self._check_owner()
        with self._vm_lock:
            self._check_open()
            try:
                yield
            finally:
                self._note_failure()

    def _awake_machine(self) -> Machine:
        with self._holding_the_vm():
            self._wake()
            return self._machine

    def _machine_if_awake(self) -> Machine | None:
        """Return the machine if it can take a call at once. This never waits."""
        if not self._vm_lock.acquire(blocking=False):
            return None
        try:
            is_awake = self._state is State.RUNNING and self._machine.is_awake
            return self._machine if is_awake else None
        finally:
            self._vm_lock.release()

    def _save(
        self, folder: Path, labels: dict[str, str] | None, attachments: Mapping[str, bytes] | None
    ) -> Bundle:
        self._wake()
        with metrics.timing("snapshot"):
            try:
                bundle = self._machine.save(folder, labels, attachments)
                # Replacing a VM would break the other calls, and its open network connections.
                is_alone = len(self._uses) == 1 and not self.settings.is_online
                if is_alone and self._machine.vmm.backlog_bytes > _MAX_BACKLOG_BYTES:
                    self._replace_machine(bundle)
            finally:
                self._machine.wake()
        return bundle

    def _suspend(self, release_machine: Callable[[], None]) -> Path:
        """Save the VM, let go of its machine, and return the snapshot's folder."""
        with host_errors("suspend a VM"), ExitStack() as undo:
            folder = scratch.new_folder(self._cache.scratch_root, "suspended")
            discard = weakref.finalize(self, scratch.remove_own, folder)
            undo.callback(self._resume)
            undo.callback(discard)
            self._suspension = _Suspension(self._machine.save(folder), discard)
            with interrupts.deferred():
                release_machine()
                self._move_to(State.SUSPENDED)
                undo.pop_all()
        return folder

    def _note_failure(self) -> None:
        if self._machine.has_failed:
            with self._state_lock:
                if State.LOST in MOVES[self._state]:
                    self._move_to(State.LOST)

    def _move_to(self, state: State) -> None:
        """Change the state. If the sandbox was closed meanwhile, end its VM and raise."""
        with self._state_lock:
            if self._state is not State.CLOSED:
                assert state is self._state or state in MOVES[self._state], (self._state, state)
                self._state = state
                self._write_row(state, is_spare=state is State.STANDBY)
        self._check_open()

    def _write_row(self, state: State, *, is_spare: bool) -> None:
        if state is State.LOST:
            self._remove_row()
        else:
            has_vmm = state not in (State.STARTING, State.SUSPENDED)
            pid = self._machine.vmm.pid if has_vmm else 0
            self.row.write(state, self._machine.shape, pid, is_spare=is_spare)

    def _note_use(self) -> None:
        self.row.mark(is_in_use=bool(self._uses))
        self._last_used = time.monotonic()

    def _wake(self) -> None:
        if self._state is State.PAUSED:
            with metrics.timing("wake"):
                self._resume()
        elif self._state is State.SUSPENDED:
            self._leave_suspension()
        else:
            # A lost machine raises its error, and Ctrl-C may have left a running one paused.
            self._machine.wake()

    def _resume(self) -> None:
        self._machine.wake()
        self._move_to(State.RUNNING)

    def _leave_suspension(self) -> None:
        """Restore the suspended VM. If that fails it stays suspended, and can be tried again."""
        assert self._suspension
        (bundle, discard), earlier = self._suspension, self._machine
        try:
            with metrics.timing("wake"):
                self._machine = self._restore(bundle, is_spare=False)
            self._move_to(State.RUNNING)
        except BaseException:
            # The earlier machine has ended, or has been handed over.
            if self._machine is not earlier:
                self._machine.close()
            self._move_to(State.SUSPENDED)
            raise
        self._suspension = None
        discard()

    def _restore(self, origin: Origin, *, is_spare: bool) -> Machine:
        """Start a machine, once the node's memory budget has room for it."""

        def on_admission(shape: Shape) -> None:
            if self._state is State.STARTING:
                # This is the first start, so the row has not been written yet.
                self.row.write(State.STARTING, shape, 0, is_spare=is_spare)
            else:
                self._move_to(State.STARTING)

        admit = partial(memory_budget.admitted, self.node, on_admission=on_admission)
        return Machine.restore(origin, self.node, self.settings, admit)

    def _replace_machine(self, bundle: Bundle) -> None:
        """Carry on in a restore of the VM, whose next snapshot then costs only what changes."""
        try:
            fresh = Machine.restore(bundle, self.node, self.settings)
        except HostError:
            # The old machine still works. Its next snapshot is only slower.
            return
        old, self._machine = self._machine, fresh
        old.close()
        self._move_to(State.RUNNING)

    def _drop_page_cache(self, drop: Callable[[], None]) -> None:
        # This slows the next call, so it is done only for users who have set a memory budget.
        if self._cache.is_frugal:
            # If it fails, the pages stay cached, which costs memory and harms nothing.
            with suppress(OSError):
                drop()

    def _check_owner(self) -> None:
        if os.getpid() != self._owner:
            raise InvalidState("a sandbox cannot be used in a forked process: pass it a snapshot")

    def _check_open(self) -> None:
        if self._state is State.CLOSED:
            # A machine that was still starting when `close` ran has not been ended yet.
            self._machine.close()
            raise InvalidState("the sandbox is closed")
