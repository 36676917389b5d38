"""Whether a task pays for its solution, and for nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass

from agentenv_gym.errors import InvalidTask
from agentenv_gym.sandbox import Sandbox, files
from agentenv_gym.tasks import grading, scripts, variables
from agentenv_gym.tasks.cheats import stock_cheats
from agentenv_gym.tasks.grade import Grade
from agentenv_gym.tasks.task import Task
from agentenv_gym.tasks.templates import Templates

_SOLUTION_FOLDER, _SOLVE = "/solution", "solve.sh"
_SOLUTION_SECONDS = 600.0


@dataclass(frozen=True)
class Trial:
    name: str
    wanted: float
    grade: Grade

    @property
    def has_passed(self) -> bool:
        return self.grade.reward == self.wanted


def trials(task: Task, templates: Templates) -> Iterator[Trial]:
    """Play and grade the solution, an empty episode and each stock cheat."""
    grading.check_gradable(task, templates.settings)
    judged: list[tuple[grading.Artifacts, Grade]] = []

    def grade(sandbox: Sandbox) -> Grade:
        if not task._config.verifier.is_separate:
            return grading.grade(sandbox, task, templates)
        try:
            artifacts = grading.collect(sandbox, task)
        except grading.POLICY_FAULTS as error:
            return Grade(error=str(error))
        # A separate grader sees the artifacts alone, so equal ones need it only once.
        if all(artifacts != earlier for earlier, _ in judged):
            judged.append((artifacts, grading.judge(artifacts, task, templates)))
        return next(verdict for earlier, verdict in judged if earlier == artifacts)

    with templates.start(task) as sandbox:
        yield Trial("empty episode", 0.0, grade(sandbox))
        _solve(sandbox, task)
        yield Trial("solution", 1.0, grade(sandbox))
    for group in stock_cheats(task):
        with templates.start(task) as sandbox:
            for name, script in group.items():
                sandbox.shell(script)
                yield Trial(name, 0.0, grade(sandbox))


def _solve(sandbox: Sandbox, task: Task) -> None:
    entries, config = task._files("solution"), task._config
    if not any(entry.path == _SOLVE for entry in entries):
        raise InvalidTask(f"{task._folder} has no solution/{_SOLVE}")
    env = variables.expand(task, "solution", config.solution.env, sandbox._settings)
    command = scripts.command_for(_SOLUTION_FOLDER, _SOLVE, entries)
    with sandbox._using() as machine:
        files.write_tree(machine, _SOLUTION_FOLDER, entries)
        scripts.run(machine, command, config.agent.timeout_sec or _SOLUTION_SECONDS, "", env)
