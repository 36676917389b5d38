"""Graded episodes in podman, with a separate grader as ours is."""

import shlex
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from pathlib import PurePosixPath

from agentenv_gym.bench.peers import IMAGE, RUN, Podman, PodmanStore
from agentenv_gym.bench.player import SUBMIT
from agentenv_gym.tasks.config import LOGS, TESTS
from agentenv_gym.tasks.format.spec import SETUP, TaskSpec


def build_image(store: PodmanStore, task: TaskSpec) -> None:
    """Make an image of the task's files as its set-up script leaves them."""
    workdir, name = task.config.environment.workdir, f"building-{task.id}"
    copy = f"mkdir -p {workdir} {LOGS}; cd {workdir}; cp -r /given/. .; rm -f {SETUP}"
    script = f"{copy}; [ ! -f /given/{SETUP} ] || bash /given/{SETUP}"
    given = f"--volume={task.folder / 'environment'}:/given:ro"
    store.call(*RUN, f"--name={name}", given, IMAGE, "bash", "-ec", script)
    store.call("commit", "--quiet", name, _image_of(task))
    store.call("rm", name)


class PodmanSlots:
    """A container for each episode, and a fresh one for its tests that gets only the artifacts."""

    def __init__(
        self,
        store: PodmanStore,
        tasks: Mapping[str, TaskSpec],
        rounds: Iterable[list[str]],
        threads: Executor,
    ) -> None:
        """`rounds` has the slots' tasks for each reset."""
        self._store, self._tasks, self._rounds, self._threads = store, tasks, iter(rounds), threads
        self._playing: list[tuple[TaskSpec, Podman]] = []

    def reset(self) -> list[str]:
        self.close()
        names = next(self._rounds)
        for task in map(self._tasks.__getitem__, names):
            container = Podman(self._store, _image_of(task), task.config.environment.workdir)
            self._playing.append((task, container))
        list(self._threads.map(lambda each: each[1].reset(), self._playing))
        return names

    def step(self, actions: list[str]) -> list[float]:
        return list(self._threads.map(self._act, self._playing, actions))

    def close(self) -> None:
        playing, self._playing = self._playing, []
        list(self._threads.map(lambda each: each[1].close(), playing))

    def _act(self, playing: tuple[TaskSpec, Podman], action: str) -> float:
        task, container = playing
        if action != SUBMIT:
            container.step(action)
            return 0.0
        # The policy could replace any program in its container, so podman itself packs the files.
        paths = [PurePosixPath(each.source) for each in task.config.artifacts]
        archives = [self._store.pipe("cp", f"{container.name}:{path}", "-") for path in paths]
        steps = [
            f"rm -rf {shlex.quote(str(path))}; mkdir -p {shlex.quote(str(path.parent))}; "
            f"head -c {len(archive)} | tar -xiC {shlex.quote(str(path.parent))}"
            for path, archive in zip(paths, archives, strict=True)
        ]
        steps += [f"bash {TESTS}/test.sh </dev/null >&2", f"cat {LOGS}/reward.txt"]
        tests = f"--volume={task.folder / 'tests'}:{TESTS}:ro"
        where = f"--workdir={task.config.environment.workdir}"
        grader = [*RUN, "--rm", "--interactive", tests, where, _image_of(task)]
        reward = self._store.pipe(*grader, "bash", "-c", "; ".join(steps), data=b"".join(archives))
        return float(reward)


def _image_of(task: TaskSpec) -> str:
    return f"{IMAGE}-{task.id}"
