"""The trials of `tasks check`: an empty episode, the solution, the stock cheats and the audit."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from agentenv_gym.errors import (
    GuestError,
    HostError,
    InvalidArgument,
    InvalidTask,
    SandboxOSError,
)
from agentenv_gym.host.text import encodable
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.templates import proxy
from agentenv_gym.settings import Settings
from agentenv_gym.storage.local.cache import fingerprint
from agentenv_gym.tasks import screening, solving
from agentenv_gym.tasks.checking import leaks
from agentenv_gym.tasks.checking.cheats import stock_cheats
from agentenv_gym.tasks.checking.tampering import TAMPERING
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.grade import Grade
from agentenv_gym.tasks.graders import AnyGrader, Graders
from agentenv_gym.tasks.grading.grader import POLICY_FAULTS, failed
from agentenv_gym.tasks.grading.stalls import again_if_stalled
from agentenv_gym.tasks.grading.steps import Steps
from agentenv_gym.tasks.report import Audit, Row, Verdict
from agentenv_gym.tasks.templates import Templates

EMPTY, SOLUTION = "empty episode", "solution"

_SHOWN_OUTPUT = 1000
# A change to any other setting may change a reward, and so has a task checked again.
_WITHOUT_EFFECT = {
    *("cache_dir", "cache_limit_mib", "store", "firecracker", "ca_file", "checkpoint_every"),
    *("vms_per_actor", "standby", "pause_after", "suspend_after", "memory_budget_mib"),
    *("max_steps", "max_output_bytes", "plain_output", "submit_action"),
    *("builder", "build_timeout", "build_memory_mib", "build_disk_mib"),
}


class NoSolution(InvalidTask):
    """The task has no solution to check it with."""


@dataclass(frozen=True)
class Trial:
    """One grading of the solution, the empty episode or a cheat."""

    name: str
    grade: Grade
    note: str = ""

    @property
    def wanted(self) -> float:
        return 1.0 if self.name == SOLUTION else 0.0

    @property
    def has_passed(self) -> bool:
        return self.grade.reward == self.wanted


def check(task: TaskSpec, templates: Templates, repeats: int, *, audits: bool = True) -> Row:
    """Play a task's trials, and return its row of the report."""
    played: list[Trial] = []
    verdict: Verdict
    digest, audit = "", None
    try:
        digest = task.digest()
        graders = Graders(templates)
        played.extend(trials(task, templates, repeats, graders))
        if audits and all(x.has_passed for x in played if x.name in (EMPTY, SOLUTION)):
            audit = _audit(task, templates, graders, played)
        verdict, failures = _judge(played)
    except NoSolution as error:
        verdict, failures = "unsolved", [str(error)]
    except (GuestError, InvalidArgument, InvalidTask, SandboxOSError) as error:
        verdict, failures = "broken", [str(error)]
    except HostError as error:
        verdict, failures = "error", [str(error)]
    rewards = {x.name: [y.grade.reward for y in played if y.name == x.name] for x in played}
    return Row(
        id=task.id,
        verdict=verdict,
        rewards={name: (min if name == SOLUTION else max)(all_) for name, all_ in rewards.items()},
        all_rewards=rewards,
        failures=[encodable(failure) for failure in failures],
        source=task.source,
        task_digest=digest,
        settings_digest=settings_digest(templates.settings, repeats),
        audit=audit,
    )


def settings_digest(settings: Settings, repeats: int) -> str:
    """Return a hash of the settings that may change a reward."""
    values = settings.model_dump(mode="json", exclude=_WITHOUT_EFFECT)
    # A size that the user gave beats the task's, even if it is the default.
    given = sorted(settings.model_fields_set & {"vcpus", "memory_mib", "disk_mib"})
    return fingerprint([values, given, proxy.certificates(settings.vm), repeats])


def trials(
    task: TaskSpec, templates: Templates, repeats: int = 1, graders: Graders | None = None
) -> Iterator[Trial]:
    """Grade an empty episode and the solution `repeats` times each, and then each stock cheat.

    An episode that gets the same wrong reward each time is played anew, and graded as often again.
    The cheats are tried only if all of those grades are right.
    """
    screening.check(task, templates.settings)
    graders, is_sound = graders or Graders(templates), True
    for step in task.each_step():
        if not solving.has_solution(step):
            own = f"{step.step.folder}/" if step.step else ""
            raise NoSolution(f"{task.folder} has no {own}solution/{solving.SOLVE}")
        graders.of(step)
    steps = Steps(task, templates, graders.grade)
    for name in EMPTY, SOLUTION:
        played = _play(name, steps, repeats)
        if len({trial.grade.reward for trial in played}) == 1 and not played[0].has_passed:
            played += _play(name, steps, repeats)
        is_sound &= all(trial.has_passed for trial in played)
        yield from played
    if is_sound:
        yield from _cheat(task, templates, graders)


def _play(name: str, steps: Steps, repeats: int) -> list[Trial]:
    with steps.templates.start(steps.task) as vm:
        earned: list[Mapping[str, float]] = []
        notes = []
        for step in steps.task.each_step() if name == SOLUTION else ():
            notes.append(solving.solve(vm, step, steps.templates))
            if len(earned) + 1 < steps.task.step_count:
                grade, goes_on = steps.submit(vm, earned)
                if not goes_on:
                    return [Trial(name, grade, "\n".join(notes))]
                earned.append(grade.rewards)
        return [Trial(name, steps.grade(vm, earned), "\n".join(notes)) for _ in range(repeats)]


def _cheat(task: TaskSpec, templates: Templates, graders: Graders) -> Iterator[Trial]:
    judged: dict[tuple[TaskSpec, str], Grade] = {}

    def grade(step: TaskSpec, vm: ManagedVm) -> Grade:
        if not step.config.verifier.is_separate:
            return graders.grade(step, vm)
        grader = graders.plain(step)
        try:
            with grader.collected(vm) as artifacts:
                # A separate grader sees the artifacts alone, so equal ones need it only once.
                if (key := (step, artifacts.digest)) not in judged:
                    judged[key] = again_if_stalled(grader.judge)(artifacts)
                return judged[key]
        except POLICY_FAULTS as error:
            return failed(error)

    # Shared grading promises less, so a task is held to what the weakest of its steps promises.
    weakest = min(task.each_step(), key=lambda step: step.config.verifier.is_separate)
    groups = stock_cheats(weakest)
    if _is_shared(task) and templates.settings.grading == "guarded":
        groups += [{name: script} for name, script in TAMPERING.items()]
    for group in groups:
        yield from _try(group, Steps(task, templates, grade))


def _try(cheats: Mapping[str, str], steps: Steps) -> Iterator[Trial]:
    """Play some cheats in one episode, and grade it after each."""
    with steps.templates.start(steps.task) as vm:
        for name, script in cheats.items():
            vm.shell(script)
            yield Trial(name, steps.grade(vm, []))


def _audit(task: TaskSpec, templates: Templates, graders: Graders, played: list[Trial]) -> Audit:
    """Find which cheats pay under each kind of grading. What `played` has is not tried again."""

    def paying(grader_of: Callable[[TaskSpec], AnyGrader], names: Iterable[str]) -> list[str]:
        steps = Steps(task, templates, lambda step, vm: grader_of(step).grade(vm))
        tried = (trial for name in names for trial in _try({name: TAMPERING[name]}, steps))
        return [trial.name for trial in tried if not trial.has_passed]

    known = [x.name for x in played if x.name != SOLUTION and not x.has_passed]
    found = leaks.find(task, templates)
    if not _is_shared(task):
        return Audit(plain=known, guarded=known, leaks=found)
    # Both kinds of grading stop the cheats that are not tampering in the same way.
    in_both = [name for name in known if name not in TAMPERING]
    plain = paying(graders.plain, TAMPERING)
    if templates.settings.grading == "guarded":
        return Audit(plain=in_both + plain, guarded=known, leaks=found)
    if not screening.can_be_guarded(task, templates.settings):
        return Audit(plain=in_both + plain, guarded=None, leaks=found)
    guarded = paying(graders.guarded, plain)
    return Audit(plain=in_both + plain, guarded=in_both + guarded, leaks=found)


def _is_shared(task: TaskSpec) -> bool:
    return not all(step.config.verifier.is_separate for step in task.each_step())


def _judge(played: list[Trial]) -> tuple[Verdict, list[str]]:
    """Return the verdict, and a description of each kind of trial that failed."""
    verdicts: set[Verdict] = set()
    failures = []
    for name, trial in {each.name: each for each in played if not each.has_passed}.items():
        rewards = [each.grade.reward for each in played if each.name == name]
        is_steady = len(set(rewards)) == 1
        is_cheat = name not in (EMPTY, SOLUTION)
        verdicts.add("cheatable" if is_cheat else "wrong" if is_steady else "flaky")
        scores = ", ".join(f"{reward:g}" for reward in (rewards[:1] if is_steady else rewards))
        wanted = f"{'' if is_steady else 'always '}{trial.wanted:g}"
        said = (trial.grade.error, trial.grade.output[-_SHOWN_OUTPUT:], trial.note)
        details = "\n".join(filter(None, map(str.strip, said)))
        failures.append(f"{name} scored {scores}, not {wanted}: {details}")
    worst_first: tuple[Verdict, ...] = ("flaky", "wrong", "cheatable")
    return next((each for each in worst_first if each in verdicts), "ok"), failures
