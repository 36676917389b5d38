"""Playing each task k times on a vector env, again after a loss, into a run's folder."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import Literal

from agentenv_gym.chat.conversation import Agent, Conversation
from agentenv_gym.chat.run_folder import Run, RunFolder
from agentenv_gym.chat.transcript import Transcript
from agentenv_gym.errors import AgentEnvError, HostError, InvalidTask
from agentenv_gym.sandbox.snapshot import source_of
from agentenv_gym.vector.slot import Slot

logger = logging.getLogger(__name__)

Keep = Literal["none", "failed", "all"]

# With this many more losses in a row than there are slots, the server or the cluster is down.
_LOSSES_TO_GIVE_UP = 16


def still_to_play(folder: RunFolder, run: Run) -> list[str]:
    """Return a task's id for each missing episode. All tasks get a first before any its second."""
    done = Counter(each.task_id for each in folder.transcripts() if each.reward is not None)
    return [task for attempt in range(run.k) for task in run.tasks if attempt >= done[task]]


class Evaluation:
    """Shares out a run's episodes among the slots."""

    def __init__(
        self,
        agent: Agent,
        folder: RunFolder,
        run: Run,
        *,
        retries: int,
        keep: Keep,
        report: Callable[[Transcript], None],
    ) -> None:
        self._agent, self._folder, self._run = agent, folder, run
        self._retries, self._keep, self._report = retries, keep, report
        self._waiting: deque[tuple[str, int]] = deque()
        self._broken: set[str] = set()
        self._losses_in_a_row = 0

    async def play(self, task_ids: list[str], slot_count: int) -> None:
        self._waiting += [(task_id, self._retries) for task_id in task_ids]
        most_losses = slot_count + _LOSSES_TO_GIVE_UP
        try:
            async with asyncio.TaskGroup() as slots:
                for slot in range(slot_count):
                    slots.create_task(self._work(slot, most_losses))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _work(self, slot: int, most_losses: int) -> None:
        while self._waiting:
            task_id, retries = self._waiting.popleft()
            if task_id in self._broken:
                continue
            transcript = await self._episode(slot, task_id)
            self._folder.add(transcript)
            self._report(transcript)
            if transcript.reward is not None:
                self._losses_in_a_row = 0
            elif task_id not in self._broken:
                self._losses_in_a_row += 1
                if self._losses_in_a_row >= most_losses:
                    raise HostError(
                        f"{most_losses} episodes in a row were lost, the last because "
                        f"{transcript.error}\nRun the same command again to resume."
                    )
                if retries:
                    self._waiting.append((task_id, retries - 1))

    async def _episode(self, slot: int, task_id: str) -> Transcript:
        conversation = Conversation(self._agent, task_id)
        transcript = conversation.transcript
        try:
            await conversation.begin(slot)
            while conversation.is_running:
                await conversation.take_turn()
        except InvalidTask as error:
            # It would fail in the same way again, and says nothing about the model.
            self._broken.add(task_id)
            transcript.ending, transcript.error = "env_error", str(error)
        if self._is_kept(transcript):
            labels = {"kind": "eval", "run": self._folder.path.resolve().name}
            try:
                transcript.snapshot = await self._agent.slots.call(slot, partial(_persist, labels))
            except AgentEnvError as error:
                logger.warning("The VM of the episode %s was not kept: %r", transcript.id, error)
        return transcript

    def _is_kept(self, transcript: Transcript) -> bool:
        if transcript.reward is None or transcript.ending == "crashed":
            return False
        has_failed = transcript.reward < self._run.threshold
        return self._keep == "all" or (self._keep == "failed" and has_failed)


def _persist(labels: dict[str, str], slot: Slot) -> str:
    stored = source_of(slot.call("sandbox", (), {}).snapshot(labels)).stored
    try:
        stored.persist()
    finally:
        stored.delete_local_copy()
    return stored.id
