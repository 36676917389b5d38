"""`Spare`: one VM that is restored and warmed up ahead of its use."""

import logging
import threading
from collections.abc import Callable, Iterable

from agentenv_gym.episode.warm_up import Exercise
from agentenv_gym.errors import AgentEnvError, SandboxOSError
from agentenv_gym.guest.constants import WARM_UP
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.tasks.format.spec import TaskSpec

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 3.0
# A stage that takes longer is probably waiting for a store, which a new VM may not need.
_TAKE_SECONDS = 15.0


class Spare:
    """A standby VM in the making. The idle timers call `advance`, and any thread may take it.

    Nothing that goes wrong here is reported. Whoever needs the VM starts another, and meets the
    same error if it lasts.

    Attributes:
        vm: The VM, from its restore until it is taken.
    """

    def __init__(
        self, task: TaskSpec, restore: Callable[[], ManagedVm | None], exercises: Iterable[Exercise]
    ) -> None:
        self.task, self._restore, self._plan = task, restore, exercises
        self._exercises: list[Exercise] = []
        self.vm: ManagedVm | None = None
        self.has_work, self.stages_done = True, 0
        self._is_closed = False
        self._stage_lock = threading.Lock()

    def advance(self) -> None:
        """Restore the VM, or else do one exercise in it."""
        with self._stage_lock:
            if not self.has_work:
                return
            has_more = False
            try:
                self._do_a_stage()
                has_more = bool(self.vm and self._exercises)
            except AgentEnvError as error:
                logger.debug("A standby VM could not be prepared: %s", error)
                # After an error inside a healthy guest, the VM is only less warm.
                self._is_closed |= not isinstance(error, SandboxOSError)
            finally:
                self.stages_done += 1
                if not has_more:
                    self.has_work = False
                if self._is_closed and self.vm:
                    self.vm.close()

    def keep(self) -> None:
        if vm := self.vm:
            vm.lifecycle.touch()

    def take(self) -> ManagedVm | None:
        """Return the VM, paused, if it works. A stage that has begun is waited for."""
        self.has_work = False
        if not self._stage_lock.acquire(timeout=_TAKE_SECONDS):
            # The stage closes the VM when it ends.
            self._is_closed = True
            return None
        try:
            vm, self.vm = self.vm, None
        finally:
            self._stage_lock.release()
        if vm and not vm.lifecycle.claim():
            vm.close()
            return None
        return vm

    def close(self, *, wait: bool = False) -> None:
        """End the VM. One that is still starting ends when it has started."""
        self.has_work, self._is_closed = False, True
        if vm := self.vm:
            vm.close()
        if wait and self._stage_lock.acquire(timeout=_CLOSE_SECONDS):
            self._stage_lock.release()

    def _do_a_stage(self) -> None:
        if self.vm is None:
            self.vm, self._exercises = self._restore(), list(self._plan)
            return
        with self.vm.lifecycle.warming_up() as machine:
            self._exercises.pop(0)(machine.guest.service(WARM_UP))
