"""`chat_rollouts`: groups of a language model's episodes, which branch where the caller says."""

import asyncio
import itertools
import logging
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from agentenv_gym.chat.commands import StyleName
from agentenv_gym.chat.conversation import Agent, Conversation
from agentenv_gym.chat.replies import ChatPolicy
from agentenv_gym.chat.run_folder import Run, RunFolder
from agentenv_gym.chat.transcript import Transcript, copy_of
from agentenv_gym.errors import GuestError, HostError, InvalidArgument, LimitExceeded
from agentenv_gym.host.iteration import BothWays
from agentenv_gym.sandbox import Snapshot
from agentenv_gym.sandbox.arguments import count
from agentenv_gym.tasks import Task
from agentenv_gym.vector.async_slots import off_the_loop
from agentenv_gym.vector.vector_env import AgentVectorEnv, check_ready_for_rollouts, task_set_of

logger = logging.getLogger(__name__)

MAX_GROUP_SIZE = 10_000

Branches = int | Mapping[int, int] | Callable[[Transcript], int]


def chat_rollouts(
    envs: AgentVectorEnv,
    policy: ChatPolicy,
    groups: int | Iterable[str | Task],
    *,
    branches: Branches = 1,
    commands: StyleName = "fenced",
    system: str | None = None,
    run_folder: str | os.PathLike[str] | None = None,
) -> BothWays[list[Transcript]]:
    """Play groups of episodes with a language model, and yield each group once it is whole.

    The result takes `for` or `async for`.

    Args:
        envs: An idle vector env with `AutoresetMode.DISABLED`.
        policy: Maps one episode's `Transcript` to the model's next reply: a text, a message or a
            chat completion. None means that its context is full. Calls of a coroutine overlap.
        groups: How many to play, or the task of each.
        branches: Into how many episodes one is forked. A number does so before the first turn, and
            a dict after the numbers of turns that are its keys. A function is asked before each.
        commands: Whether the model writes "fenced" blocks of bash, or calls "tools".
        system: The system prompt, in place of ours. An empty one is left out.
        run_folder: Where to add the transcripts, for `agentenv-gym view`.
    """
    check_ready_for_rollouts(envs, "chat_rollouts")
    agent = Agent(envs, policy, commands, system)
    player = _Player(agent, envs.num_envs, _task_ids(envs, groups), _as_function(branches))
    return BothWays(player.play(None if run_folder is None else Path(run_folder).expanduser()))


@dataclass(eq=False)
class _Group:
    """The episodes that come from one reset, and the snapshots that its forks begin from."""

    members: list[Conversation] = field(default_factory=list)
    unfinished: int = 1
    snapshots: list[Snapshot] = field(default_factory=list)


class _Player:
    """The state of one call of `chat_rollouts`: which slots are free, and which forks wait."""

    def __init__(
        self,
        agent: Agent,
        slot_count: int,
        task_ids: Iterator[str | None],
        branches: Callable[[Transcript], int],
    ) -> None:
        self._agent, self._task_ids, self._branches = agent, task_ids, branches
        self._free = list(range(slot_count))
        self._waiting: deque[tuple[_Group, Conversation]] = deque()
        self._playing: dict[asyncio.Task[None], tuple[_Group, Conversation]] = {}
        self._groups: set[_Group] = set()

    async def play(self, run_folder: Path | None) -> AsyncGenerator[list[Transcript], None]:
        with ExitStack() as resources:
            folder = run_folder and resources.enter_context(RunFolder(run_folder).writing(Run()))
            is_cancelled = False
            try:
                while self._fill_slots():
                    done, _ = await asyncio.wait(self._playing, return_when="FIRST_COMPLETED")
                    for group in filter(None, [self._carry_on(task) for task in done]):
                        await self._release(group)
                        transcripts = [each.transcript for each in group.members]
                        if folder:
                            folder.add(*transcripts)
                        yield transcripts
            except asyncio.CancelledError:
                is_cancelled = True
                raise
            finally:
                await self._stop(waits=not is_cancelled)

    def _fill_slots(self) -> bool:
        """Give free slots to waiting forks, and then to new groups. Tell whether any plays."""
        while self._free and (self._waiting or self._add_group()):
            group, conversation = self._waiting.popleft()
            self._start(group, conversation, self._free.pop())
        return bool(self._playing)

    def _add_group(self) -> bool:
        for task_id in itertools.islice(self._task_ids, 1):
            group = _Group([Conversation(self._agent, task_id)])
            self._groups.add(group)
            self._waiting.append((group, group.members[0]))
        return bool(self._waiting)

    def _start(self, group: _Group, conversation: Conversation, slot: int | None) -> None:
        task = asyncio.create_task(self._advance(group, conversation, slot))
        self._playing[task] = group, conversation

    async def _advance(self, group: _Group, conversation: Conversation, slot: int | None) -> None:
        """Begin an episode in a slot, or go on with it, until it ends or has forked."""
        if slot is not None:
            await conversation.begin(slot)
        # An episode that has just forked, and each of its forks, takes a turn before it may again.
        may_fork = slot is not None and not conversation.transcript.parent
        while conversation.is_running:
            if may_fork and await self._fork(group, conversation):
                return
            await conversation.take_turn()
            may_fork = True

    async def _fork(self, group: _Group, conversation: Conversation) -> bool:
        more = count(self._branches(copy_of(conversation.transcript)), "branches", least=1) - 1
        if len(group.members) + more > MAX_GROUP_SIZE:
            raise LimitExceeded(f"branches would make a group of over {MAX_GROUP_SIZE} episodes")
        if not more:
            return False
        try:
            snapshot = await self._agent.slots.snapshot(conversation.slot)
        except (GuestError, HostError) as error:
            # If the VM has been lost, its next step says so.
            logger.warning("An episode could not be forked, so its group is smaller: %s", error)
            return False
        forks = [conversation.fork(snapshot) for _ in range(more)]
        group.snapshots.append(snapshot)
        group.members += forks
        group.unfinished += more
        self._waiting += [(group, fork) for fork in forks]
        return True

    def _carry_on(self, task: asyncio.Task[None]) -> _Group | None:
        """See to an episode that has ended or forked. Return its group if that is now whole."""
        group, conversation = self._playing.pop(task)
        task.result()
        if conversation.is_running:
            self._start(group, conversation, None)
            return None
        self._free.append(conversation.slot)
        group.unfinished -= 1
        return None if group.unfinished else group

    async def _release(self, group: _Group) -> None:
        self._groups.remove(group)
        for snapshot in group.snapshots:
            try:
                await off_the_loop(snapshot.delete)
            except HostError as error:
                logger.warning("The snapshot of a fork stays until this process ends: %s", error)

    async def _stop(self, *, waits: bool) -> None:
        """Drop the unfinished episodes. Ctrl-C does not wait for their commands."""
        for task in self._playing:
            task.cancel()
        await asyncio.gather(*self._playing, return_exceptions=True)
        if waits:
            await self._agent.slots.settle()
        for group in list(self._groups):
            await self._release(group)


def _task_ids(envs: AgentVectorEnv, groups: int | Iterable[str | Task]) -> Iterator[str | None]:
    if isinstance(groups, str):
        raise InvalidArgument(f"groups must be a number or a list of tasks, such as [{groups!r}]")
    if isinstance(groups, Iterable):
        task_ids = (task_set_of(envs).find(task).id for task in groups)
        # A list is checked at once, and anything else may be endless.
        return iter(list(task_ids)) if isinstance(groups, Collection) else task_ids
    return itertools.repeat(None, count(groups, "groups"))


def _as_function(branches: Branches) -> Callable[[Transcript], int]:
    if callable(branches):
        return branches
    given = branches if isinstance(branches, Mapping) else {0: branches}
    table = {count(k, "a key of branches"): count(v, "branches", least=1) for k, v in given.items()}
    return lambda transcript: table.get(transcript.turns, 1)
