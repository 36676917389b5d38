"""`EpisodeRunner`: one episode after another, each beginning with a restored VM."""

from agentenv_gym.episode.episode import Episode
from agentenv_gym.episode.progress import Info, Progress
from agentenv_gym.episode.standby import Standby
from agentenv_gym.episode.task_set import TaskSet
from agentenv_gym.errors import InvalidState
from agentenv_gym.host import metrics
from agentenv_gym.sandbox import Sandbox
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.vm.bundle import Bundle
from agentenv_gym.tasks import Task
from agentenv_gym.tasks.task import spec_of


class EpisodeRunner:
    """Owns the current episode of one env, and its standby VMs.

    If a new episode cannot be started, the current one goes on.

    Attributes:
        episode: The current episode, which may have ended. It is None before the first.
        checkpoints_itself: Passed to each new `Episode`.
    """

    def __init__(self, task_set: TaskSet, episode: Episode | None = None) -> None:
        self.task_set, self.episode = task_set, episode
        self.checkpoints_itself = True
        self._standby = Standby(task_set.templates, runs_tests=not task_set.reward_fn)
        self._is_closed = False

    @property
    def sandbox(self) -> Sandbox | None:
        return self.episode.sandbox if self.episode else None

    @property
    def is_prefetching(self) -> bool:
        """Whether a standby VM has yet to be restored or warmed up."""
        return self._standby.has_work

    def start(self, task: Task, next_task: Task) -> Episode:
        """Begin a task. A standby VM is prepared for `next_task`, which is only a prediction."""
        self.check_open()
        with metrics.timing("reset"):
            self.task_set.prepare_grader(task)
            vm = self._standby.start(spec_of(task))
            self._standby.expect(spec_of(next_task))
            return self._begin(Progress(task.instruction, Info(task.id)), vm)

    def resume(self, saved: Bundle) -> Episode:
        """Carry on with the episode in a snapshot."""
        self.check_open()
        with metrics.timing("reset"):
            progress = Progress.saved_in(saved.attachment)
            task = self.task_set.find(progress.info.task_id)
            return self._begin(progress, self.task_set.templates.resume(spec_of(task), saved))

    def with_episode(self, episode: Episode | None) -> "EpisodeRunner":
        """Return a runner like this one for a fork. It has no standby VM until its first start."""
        twin = EpisodeRunner(self.task_set, episode)
        twin.checkpoints_itself = self.checkpoints_itself
        if self._is_closed:
            twin.close()
        return twin

    def close(self) -> None:
        self._is_closed = True
        if self.episode:
            self.episode.close()
        self._standby.close()

    def check_open(self) -> None:
        if self._is_closed:
            raise InvalidState("the env is closed")

    def _begin(self, progress: Progress, vm: ManagedVm) -> Episode:
        old = self.episode
        self.episode = Episode(
            self.task_set, progress, vm, self._standby, checkpoints_itself=self.checkpoints_itself
        )
        if old and (old_vm := old.abandon()):
            self._standby.change_over(old_vm, vm)
        return self.episode
