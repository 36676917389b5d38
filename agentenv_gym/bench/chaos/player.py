"""Playing episodes with forks and persisted snapshots, and checking all that comes back."""

import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from agentenv_gym import AgentVectorEnv, HostError, Snapshot, SnapshotNotFound
from agentenv_gym.bench.chaos.tasks import TASKS, State
from agentenv_gym.sandbox.snapshot import source_of
from agentenv_gym.vector.vector_env import dispatcher_of

logger = logging.getLogger(__name__)

_FORK_CHANCE, _SNAPSHOT_CHANCE = 0.5, 0.25
# A snapshot is restored once this many newer ones exist, so it has lived through several faults.
_KEPT_SNAPSHOTS = 6


@dataclass(frozen=True)
class _Saved:
    snapshot: Snapshot
    state: State


@dataclass(frozen=True)
class _Result:
    observation: str
    reward: float
    terminated: bool
    error: str


class Player:
    """Plays rounds, in each of which every slot has one episode.

    Attributes:
        counts: How many episodes, forks and snapshots there have been.
        problems: All that should not have happened.
        saved: The persisted snapshots that have yet to be restored, oldest first.
    """

    def __init__(
        self, envs: AgentVectorEnv, seed: int, may_have_harmed: Callable[[float], bool]
    ) -> None:
        """`may_have_harmed` tells whether a fault since a monotonic time excuses a loss."""
        self._envs, self._random, self._may_have_harmed = envs, random.Random(seed), may_have_harmed
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []
        self.saved: list[_Saved] = []
        self._running: dict[int, State] = {}
        self._round_began = 0.0

    def play_round(self, *, is_winding_up: bool = False) -> None:
        """While it winds up, it takes no new snapshot, and restores as many as it can."""
        self._round_began = time.monotonic()
        due = self.saved[: self._envs.num_envs] if is_winding_up else self.saved[:-_KEPT_SNAPSHOTS]
        resumed = dict(zip(range(self._envs.num_envs), due, strict=False))
        self._reset(resumed)
        self._step()
        for slot in resumed.keys() & self._running.keys():
            self._retire(resumed[slot])
        if self._random.random() < _FORK_CHANCE and self._running:
            self._fork()
        if self._random.random() < _SNAPSHOT_CHANCE and self._running and not is_winding_up:
            self._persist()
        self._step()
        self._submit()

    def settle(self) -> None:
        """Give each slot a new episode, so that every measurement finds the run in one state."""
        self._round_began = time.monotonic()
        self._reset({}, tasks=list(TASKS))
        self._step()

    def _reset(self, resumed: Mapping[int, _Saved], tasks: list[str] | None = None) -> None:
        self._running = {}
        for slot in range(self._envs.num_envs):
            state = State(tasks[slot] if tasks else self._random.choice(list(TASKS)))
            saved = resumed.get(slot)
            options = {"snapshot": saved.snapshot} if saved else {"task": state.task}
            try:
                with self._may_fail("reset"):
                    self._envs.send_reset([slot], options)
                    self._running[slot] = saved.state if saved else state
            except SnapshotNotFound as error:
                self.problems.append(f"a persisted snapshot was lost: {error}")
                self.saved = [each for each in self.saved if each is not saved]
        self._receive()

    def _step(self) -> None:
        steps = {slot: state.step(self._random) for slot, state in self._running.items()}
        for slot, result in self._send({slot: step[0] for slot, step in steps.items()}).items():
            _, printed, self._running[slot] = steps[slot]
            self._check(slot, result, _Result(printed, 0.0, False, ""))

    def _submit(self) -> None:
        answers = {slot: state.answer(self._random) for slot, state in self._running.items()}
        for slot, result in self._send({slot: each[0] for slot, each in answers.items()}).items():
            self._check(slot, result, _Result("", 0.0, False, ""))
        for slot, result in self._send(dict.fromkeys(self._running, "submit")).items():
            self.counts["episodes graded"] += 1
            self._check(slot, result, _Result("", answers[slot][1], True, ""))

    def _fork(self) -> None:
        """Copy one episode over another slot, which may have lost its own."""
        sources = list(range(self._envs.num_envs))
        source = self._random.choice(list(self._running))
        target = self._random.choice([slot for slot in sources if slot != source])
        sources[target] = source
        self._running.pop(target, None)
        with self._may_fail("fork"):
            self._envs.fork(sources)
            self._running[target] = self._running[source]
            node_of = dispatcher_of(self._envs).pool.node_of
            place = "within a node" if node_of(source) == node_of(target) else "across nodes"
            self.counts[f"forks {place}"] += 1

    def _persist(self) -> None:
        slot = self._random.choice(list(self._running))
        with self._may_fail("snapshot"):
            (snapshot,) = self._envs.snapshot([slot])
            try:
                snapshot.persist()
            except HostError:
                snapshot.delete()
                raise
            # From now on only the store has it.
            source_of(snapshot).stored.delete_local_copy()
            self.saved.append(_Saved(snapshot, self._running[slot]))
            self.counts["snapshots persisted"] += 1

    def _retire(self, saved: _Saved) -> None:
        """Delete a snapshot that has been restored, and found to hold what it should."""
        self.saved.remove(saved)
        self.counts["snapshots restored"] += 1
        with self._may_fail("delete"):
            saved.snapshot.delete()

    def _send(self, actions: Mapping[int, str]) -> dict[int, _Result]:
        if actions:
            self._envs.send(list(actions.values()), list(actions))
        return self._receive()

    def _receive(self) -> dict[int, _Result]:
        """Wait for all the running slots, and return the results of those that were not lost."""
        if not self._running:
            return {}
        observations, rewards, terminated, _, info = self._envs.recv(len(self._running))
        results = {}
        for row, slot in enumerate(map(int, info["env_id"])):
            error = info["error"][row]
            if info["env_error"][row]:
                del self._running[slot]
                self._note_loss("episodes lost", error)
            else:
                ending = float(rewards[row]), bool(terminated[row])
                results[slot] = _Result(observations[row], *ending, error)
        return results

    def _check(self, slot: int, result: _Result, expected: _Result) -> None:
        if result != expected:
            state = self._running.pop(slot)
            what = "reward" if result.terminated else "output"
            self.problems.append(f"a wrong {what} in {state.task}: {result}, not {expected}")

    @contextmanager
    def _may_fail(self, call: str) -> Iterator[None]:
        try:
            yield
        except HostError as error:
            self._note_loss("calls that raised HostError", f"{call}: {error}")

    def _note_loss(self, kind: str, error: str) -> None:
        self.counts[kind] += 1
        logger.info("%s: %.300r", kind, error)
        if not self._may_have_harmed(self._round_began):
            self.problems.append(f"a loss that no kill or full disk explains: {error}")
