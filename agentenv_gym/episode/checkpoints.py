"""An episode's checkpoints: snapshots that are persisted in the background, newest only."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from agentenv_gym.errors import AgentEnvError, GuestError, HostError
from agentenv_gym.host import threads
from agentenv_gym.sandbox import Snapshot
from agentenv_gym.sandbox.snapshot import source_of

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Checkpoints:
    """The snapshots from which one episode can be resumed if its node is lost.

    A thread uploads each one, and deletes those that newer ones have replaced. One that cannot be
    made is logged and skipped, and the episode goes on.
    """

    def __init__(self, every: int, step: int) -> None:
        self._every, self._last_step = every, step
        self._thread = ThreadPoolExecutor(1, "agentenv-checkpoints")
        self._upload: Future[None] | None = None
        self._durable: list[Snapshot] = []
        self._reported: Snapshot | None = None

    def take_if_due(self, step: int, take: Callable[[], Snapshot]) -> None:
        """Start a checkpoint if enough steps have passed, and the last upload has finished."""
        if step - self._last_step >= self._every and (not self._upload or self._upload.done()):
            self._last_step = step
            try:
                self._upload = self._submit(self._persist, take())
            except (GuestError, HostError) as error:
                logger.warning("No checkpoint at step %d: %s", step, error)

    def report(self) -> str:
        """Return the id of the newest durable checkpoint, or nothing.

        This report may be lost on its way to the trainer. So the checkpoint that was reported last
        time is kept too, and only older ones are deleted.
        """
        if self._reported:
            self._submit(self._drop_before, self._reported)
        self._reported = next(iter(self._durable[-1:]), None)
        return self._reported.id if self._reported else ""

    def finish(self, *, keep_reported: bool, wait: bool = False) -> None:
        """Delete all the checkpoints, or all but the one that was reported last."""
        self._submit(self._drop_all_but, self._reported if keep_reported else None)
        self._thread.shutdown(wait)

    def _submit(self, job: Callable[[T], None], argument: T) -> Future[None]:
        return self._thread.submit(threads.logging_failures("checkpoints")(job), argument)

    def _persist(self, snapshot: Snapshot) -> None:
        try:
            snapshot.persist()
            self._durable.append(snapshot)
        except AgentEnvError as error:
            logger.warning("A checkpoint could not be persisted: %s", error)
        finally:
            source_of(snapshot).stored.delete_local_copy()

    def _drop_before(self, kept: Snapshot) -> None:
        self._drop(self._durable[: self._durable.index(kept)])

    def _drop_all_but(self, kept: Snapshot | None) -> None:
        self._drop([each for each in self._durable if each != kept])

    def _drop(self, snapshots: list[Snapshot]) -> None:
        try:
            for snapshot in snapshots:
                snapshot.delete()
                self._durable.remove(snapshot)
        except HostError as error:
            logger.warning("An old checkpoint could not be deleted: %s", error)
