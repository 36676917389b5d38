"""Learning what a task's grader uses, by tracing it on the solution and on an empty episode."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from agentenv_gym.errors import InvalidTask
from agentenv_gym.guest.constants import ADDED, DELETED
from agentenv_gym.host import progress
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.vm.client.inspection import Change, Write
from agentenv_gym.storage.local.cache import fingerprint
from agentenv_gym.storage.manifests.built import Built, forget
from agentenv_gym.tasks import solving
from agentenv_gym.tasks.config import LOGS, TESTS
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.grade import Grade
from agentenv_gym.tasks.grading import logs, stalls
from agentenv_gym.tasks.grading.grader import Grader
from agentenv_gym.tasks.grading.steps import Steps
from agentenv_gym.tasks.guarding import places
from agentenv_gym.tasks.guarding.evidence import (
    GUARDS,
    Evidence,
    Means,
    TracedGrading,
    gather,
    identity,
)
from agentenv_gym.tasks.guarding.grader import GuardedGrader
from agentenv_gym.tasks.guarding.means import Rules
from agentenv_gym.tasks.guarding.plan import Plan, is_leftover
from agentenv_gym.tasks.recipe import blaming_the_task

logger = logging.getLogger(__name__)

RULES_VERSION = 1
"""Part of the key of stored evidence. Raise it when this package's rules change."""

# An import that fails opens no file, so Python has to tell of it. That may confuse a grader which
# reads a program's errors, so it is not done on the solution, whose reward matters.
_SHOW_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}


class _Unproven(Exception):
    """The evidence lacks a solution that works. A mirror may be down, so it is not stored."""

    def __init__(self, evidence: Evidence, reason: str) -> None:
        super().__init__(reason)
        self.evidence = evidence


def guard(plain: Grader) -> GuardedGrader:
    """Return a shared task's guarded grader. Its evidence is gathered once for all of a store."""
    task, settings = plain.task, plain.templates.settings
    played = [*_earlier_steps(task), task]
    inputs = [
        [RULES_VERSION, plain.templates.template(task).key, task.tests.digest],
        [x.files(x.solution_folder).digest for x in played],
        [x.step and x.files(f"{x.step.folder}/workdir").digest for x in played],
        [x.config.model_dump(mode="json", exclude={"metadata"}) for x in played],
        [settings.reward_key, settings.private_tests, settings.network, settings.grader_network],
    ]

    def build(folder: Path) -> Evidence:
        with progress.working(f"Tracing the grader of {task.id}"), blaming_the_task(task):
            return _learn(plain)

    key = GUARDS + fingerprint(inputs)
    try:
        evidence = Built(settings.node, key, Evidence, build).record()
        forget(settings.node, key)
    except _Unproven as error:
        logger.warning(
            "Task %r %s, so guarded grading may miss a cheat there, or undo honest work. See why "
            "with: agentenv-gym tasks check",
            task.id,
            error,
        )
        evidence = error.evidence
    return GuardedGrader(plain, evidence)


def _learn(plain: Grader) -> Evidence:
    task, templates = plain.task, plain.templates
    with templates.start(task) as vm:
        _reach_step(vm, plain)
        empty, empty_grade, _ = _trace(plain, vm, _SHOW_IMPORTS)
        if not solving.has_solution(task):
            raise _Unproven(_gather(plain, [empty]), "has no solution")
        solving.solve(vm, task, templates)
        solved, grade, writes = _trace(plain, vm, {})
        evidence = _gather(plain, [empty, solved])
        work = _needed_by_solution(plain, vm, evidence, writes, grade.reward)
    evidence = evidence.model_copy(update={"work": work})
    if grade.reward <= empty_grade.reward:
        raise _Unproven(evidence, "pays no more for its solution than for an empty episode")
    return evidence


def _earlier_steps(task: TaskSpec) -> list[TaskSpec]:
    return task.whole.each_step()[: task.step_number] if task.whole else []


def _reach_step(vm: ManagedVm, plain: Grader) -> None:
    """Solve the steps before the grader's own, without grading them."""
    whole = plain.task.whole or plain.task
    steps = Steps(whole, plain.templates, lambda *_: Grade(), grades_last_only=True)
    for number, step in enumerate(_earlier_steps(plain.task)):
        if solving.has_solution(step):
            solving.solve(vm, step, plain.templates)
        grade, goes_on = steps.submit(vm, [{}] * number)
        if not goes_on:
            raise InvalidTask(f"cannot prepare guarded grading for {whole.id!r}: {grade.error}")


@stalls.again_if_stalled
def _trace(
    plain: Grader, vm: ManagedVm, variables: Mapping[str, str]
) -> tuple[TracedGrading, Grade, list[Write]]:
    """Grade plainly, and record it. Also return what the episode's processes wrote meanwhile."""
    with plain.fork_of(vm) as machine:
        guest, inspector = machine.guest, machine.guest.inspector
        found, left = inspector.changes(), list(logs.left_by_policy(guest))
        guest.seclude([TESTS, LOGS])
        inspector.start_watch()
        inspector.start_trace()
        plain.collect_in_seclusion(guest)
        grade = plain.run_tests(machine, left, variables)
        uses, writes = inspector.end_trace(), inspector.end_watch()
        before = {x.path for x in found} | {x.path for x in writes}
        made = [x for x in inspector.changes() if x.path not in before and _is_worth_knowing(x)]
        digests = inspector.digests(made)
    identities = {x.path: identity(x, digests.get(x.path, "")) for x in made}
    return TracedGrading(found, uses, identities), grade, writes


def _is_worth_knowing(change: Change) -> bool:
    path = change.path
    is_tool = places.is_system(path) or places.python_prefix(path) or places.node_package(path)
    is_kept = not (change.kind == DELETED or is_leftover(change) or places.store_of(path))
    return is_kept and bool(is_tool or places.is_temporary(path))


def _gather(plain: Grader, runs: list[TracedGrading]) -> Evidence:
    config, startup = plain.task.config, plain.templates.startup(plain.task)
    tests = b"\n".join(entry.data for entry in plain.task.tests.entries).decode(errors="replace")
    variables = startup.env | config.environment.env | config.verifier.env
    return gather(runs, config.environment.workdir or startup.workdir or "/", tests, variables)


def _needed_by_solution(
    plain: Grader, vm: ManagedVm, evidence: Evidence, writes: list[Write], reward: float
) -> frozenset[Means]:
    """Find which of the means that the solution changes it cannot earn its reward without."""

    def is_enough(work: set[Means]) -> bool:
        trial = GuardedGrader(plain, evidence.model_copy(update={"work": frozenset(work)}))
        return trial.grade(vm).reward >= reward

    groups = _touched_means(plain, vm, evidence, writes)
    if not groups or is_enough(set()):
        return frozenset()
    needed = set().union(*groups)
    for group in groups:
        if needed != group and is_enough(needed - group):
            needed -= group
    return frozenset(needed)


def _touched_means(
    plain: Grader, vm: ManagedVm, evidence: Evidence, writes: list[Write]
) -> list[set[Means]]:
    """Return the means that the solution changes, in groups that are each tried by one grading."""
    groups = defaultdict(set)
    with plain.fork_of(vm) as machine:
        plan = Plan(Rules(evidence), machine.guest, plain.user)
    for means, changes in plan.undone.items():
        if files := [x for x in changes if not is_leftover(x)]:
            # A solution that needs some new package must not thereby open up the grader's own.
            is_graders = any(x.kind != ADDED or x.path in evidence.made for x in files)
            groups[means.kind, is_graders].add(means)
    for means in plan.tampering(writes).values():
        groups[means.kind, True].add(means)
    return list(groups.values())
