"""`Conversation`: one episode between a language model and one slot of a vector env."""

import copy
import time
from contextlib import suppress
from typing import Any, Self

from gymnasium.spaces import Text

from agentenv_gym.chat.commands import Reading, style_named
from agentenv_gym.chat.replies import Asker, ChatPolicy
from agentenv_gym.chat.transcript import Ending, Transcript, copy_of, new_id
from agentenv_gym.episode.notes import OVER, with_notes
from agentenv_gym.errors import HostError, InvalidArgument, SnapshotNotFound
from agentenv_gym.sandbox import Snapshot
from agentenv_gym.vector.async_slots import AsyncSlots
from agentenv_gym.vector.slot import Slot, Transition
from agentenv_gym.vector.vector_env import AgentVectorEnv, task_set_of


class Agent:
    """What all the conversations of one run share: the model, its prompt, and the env's rules."""

    def __init__(
        self, envs: AgentVectorEnv, policy: ChatPolicy, commands: str, system: str | None
    ) -> None:
        rules = task_set_of(envs).rules
        spaces = envs.single_observation_space, envs.single_action_space
        if not all(isinstance(space, Text) for space in spaces):
            raise InvalidArgument("a language model needs an env of text, as AgentEnv/Shell-v0 is")
        if rules.submit_action is None:
            raise InvalidArgument("a model that has finished is submitted: set submit_action")
        if not (system is None or isinstance(system, str)):
            raise InvalidArgument(f"system must be a str or None, not {system!r:.100}")
        self.slots, self.asker, self.style = AsyncSlots(envs), Asker(policy), style_named(commands)
        self.system = self.style.system if system is None else system
        self.submit_action, self.max_turns = rules.submit_action, rules.max_steps


class Conversation:
    """Plays one episode, a turn at a time. A turn is a reply, and all the commands in it.

    Attributes:
        transcript: What has happened so far.
        options: Those of the reset that it begins with.
        slot: Where its VM is, once it has begun.
    """

    def __init__(self, agent: Agent, task_id: str | None) -> None:
        """Prepare for a task, or for the one that the slot's generator will pick."""
        self.transcript = Transcript(task_id=task_id or "", tools=agent.style.tools)
        self.slot = -1
        self._agent = agent
        self.options: dict[str, Any] = {"task": task_id}
        self._earned = 0.0
        self._started = 0.0

    @property
    def is_running(self) -> bool:
        return not self.transcript.ending

    async def begin(self, slot: int) -> None:
        self.slot, self._started = slot, time.monotonic() - self.transcript.seconds
        try:
            start = await self._agent.slots.reset(slot, self.options)
        except (HostError, SnapshotNotFound) as error:
            # The node that had a fork's snapshot has died.
            self._end("env_error", str(error))
            return
        if start.is_last:
            self._end("env_error", start.info["error"])
        elif not self.transcript.messages:
            self.transcript.task_id = start.info["task_id"]
            if self._agent.system:
                self._say("system", self._agent.system)
            self._say("user", start.observation)

    async def take_turn(self) -> None:
        if reading := await self._ask():
            await self._act_on(reading)
            if self.is_running and self.transcript.turns >= self._agent.max_turns:
                await self._cut_short("step_limit")
        self.transcript.seconds = time.monotonic() - self._started

    def fork(self, snapshot: Snapshot) -> Self:
        """Return a conversation that will begin where this one is, which `snapshot` has saved."""
        twin, own = copy.copy(self), self.transcript
        twin.transcript = copy_of(own, id=new_id(), parent=own.id, forked_at=own.turns)
        twin.options = {"snapshot": snapshot}
        return twin

    async def _ask(self) -> Reading | None:
        """Return the model's next reply, or end the episode if there is none."""
        own, asked_at = self.transcript, time.monotonic()
        try:
            reply = await self._agent.asker.ask(copy_of(own))
        except HostError as error:
            self._end("model_error", str(error))
            return None
        finally:
            own.model_seconds += time.monotonic() - asked_at
        if reply is None:
            await self._cut_short("context_full")
            return None
        reading = self._agent.style.read(reply.message, is_cut_off=reply.is_cut_off)
        own.messages.append(reading.message)
        own.turns += 1
        own.prompt_tokens += reply.prompt_tokens
        own.completion_tokens += reply.completion_tokens
        return reading

    async def _act_on(self, reading: Reading) -> None:
        if reading.commands or reading.problem:
            outputs = [await self._run(command) for command in reading.commands]
            self.transcript.messages += self._agent.style.answer(reading, outputs)
            return
        seen = await self._step(self._agent.submit_action)
        if self.is_running:
            # The task has a further step, and this is its instruction.
            self._say("user", seen.observation)

    async def _run(self, command: str) -> str:
        if not self.is_running:
            return OVER
        self.transcript.commands += 1
        seen = await self._step(command)
        return with_notes(seen.observation, seen.info, is_over=seen.is_last)

    async def _cut_short(self, ending: Ending) -> None:
        """Have the work graded as it stands, through the user's wrappers and all further steps."""
        while self.is_running:
            await self._step(self._agent.submit_action)
        if self.transcript.ending in ("submitted", "step_limit"):
            self.transcript.ending = ending

    async def _step(self, action: str) -> Transition:
        seen = await self._agent.slots.step(self.slot, action)
        self._earned += seen.reward
        if seen.is_last:
            own, info = self.transcript, seen.info
            self._end(self._ending_of(seen, action), info["error"])
            if not info["env_error"]:
                own.reward, own.rewards = self._earned, dict(info.get("rewards", {}))
                own.undone = list(info.get("undone", ()))
                # The reward stands, even if the actor has been lost since.
                with suppress(HostError):
                    own.grader_output = await self._agent.slots.call(self.slot, _grader_output)
        return seen

    def _ending_of(self, last: Transition, action: str) -> Ending:
        if last.info["env_error"]:
            return "env_error"
        if not last.terminated:
            return "truncated"
        if last.info["error"] and "rewards" not in last.info:
            return "crashed"
        if action.strip() == self._agent.submit_action:
            return "submitted"
        return "step_limit" if last.info["step"] >= self._agent.max_turns else "time_limit"

    def _say(self, role: str, text: str) -> None:
        self.transcript.messages.append({"role": role, "content": text})

    def _end(self, ending: Ending, error: str) -> None:
        self.transcript.ending, self.transcript.error = ending, error


def _grader_output(slot: Slot) -> str:
    grade = slot.call("last_grade", (), {})
    return str(grade.output) if grade else ""
