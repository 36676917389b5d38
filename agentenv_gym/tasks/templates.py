"""Starting tasks' VMs, each from a template that is built when it is first needed."""

from agentenv_gym.images.image import Startup
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.templates.build import Template
from agentenv_gym.sandbox.vm.bundle import Bundle
from agentenv_gym.settings import Settings, VmSettings
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.tasks import networks
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.recipe import Recipe, blaming_the_task


class Templates:
    """The templates of the tasks that have been played under one set of settings.

    It starts their VMs. A task's environment is read once, when the task is first used.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._node, self._vm = settings.node, settings.vm
        self.cache = Cache.of(self._node)
        self._known: dict[tuple[TaskSpec, bool], tuple[Template, Recipe]] = {}

    def __reduce__(self) -> tuple[type["Templates"], tuple[Settings]]:
        return Templates, (self.settings,)

    def template(self, task: TaskSpec) -> Template:
        return self._find(task, is_grader=False)[0]

    def grader_settings(self, task: TaskSpec) -> VmSettings:
        return networks.settings_for(task, self._vm, "grader")

    def start(self, task: TaskSpec) -> ManagedVm:
        """Start the policy's VM at the beginning of the task."""
        with blaming_the_task(task):
            return ManagedVm(self.template(task), self._node, self._policy_settings(task))

    def start_standby(self, task: TaskSpec, *, is_grader: bool) -> ManagedVm | None:
        """Restore a VM that may never be used, if its template exists. Nothing is built for it."""
        if not (template := self._find(task, is_grader=is_grader)[0]).exists():
            return None
        settings = self.grader_settings(task) if is_grader else self._policy_settings(task)
        return ManagedVm(template, self._node, settings, is_standby=True)

    def resume(self, task: TaskSpec, saved: Bundle) -> ManagedVm:
        """Start the policy's VM from a snapshot that was taken during the task."""
        return ManagedVm(saved, self._node, self._policy_settings(task))

    def build(self, task: TaskSpec, *, is_grader: bool = False) -> None:
        with blaming_the_task(task):
            self._find(task, is_grader=is_grader)[0].record()

    def start_grader(self, task: TaskSpec) -> ManagedVm:
        with blaming_the_task(task):
            template = self._find(task, is_grader=True)[0]
            return ManagedVm(template, self._node, self.grader_settings(task))

    def startup(self, task: TaskSpec, *, is_grader: bool = False) -> Startup:
        """Return how the policy's image, or the one that the tests run in, starts processes."""
        with blaming_the_task(task):
            return self._find(task, is_grader=is_grader)[1].startup()

    def _policy_settings(self, task: TaskSpec) -> VmSettings:
        return networks.settings_for(task, self._vm, "policy")

    def _find(self, task: TaskSpec, *, is_grader: bool) -> tuple[Template, Recipe]:
        is_own = is_grader and task.has_own_grader()
        task = task if is_own else task.whole or task
        if (task, is_own) not in self._known:
            recipe = Recipe(task.on_this_node(self.cache), self.settings, is_grader=is_own)
            self._known[task, is_own] = recipe.template(), recipe
        return self._known[task, is_own]
