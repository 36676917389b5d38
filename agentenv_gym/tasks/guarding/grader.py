"""Grading a shared task in a fork in which the means of grading are as the template had them."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from agentenv_gym.host.text import encodable
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.tasks.config import LOGS, TESTS
from agentenv_gym.tasks.grade import Grade
from agentenv_gym.tasks.grading import logs, stalls
from agentenv_gym.tasks.grading.grader import POLICY_FAULTS, Grader, failed
from agentenv_gym.tasks.guarding import means, places, undoing
from agentenv_gym.tasks.guarding.evidence import Evidence
from agentenv_gym.tasks.guarding.plan import Plan

_MAX_REPORTED = 1000
_INIT_SECONDS = 60.0


class GuardedGrader:
    """Runs a task's tests once the policy's changes to the means of grading have been undone."""

    def __init__(self, plain: Grader, evidence: Evidence) -> None:
        # A long run meets thousands of tasks, so the evidence of each is kept compressed.
        self._plain, self._packed_evidence = plain, zlib.compress(evidence.text())

    @property
    def evidence(self) -> Evidence:
        return Evidence.model_validate_json(zlib.decompress(self._packed_evidence))

    def grade(self, vm: ManagedVm) -> Grade:
        try:
            grade, tampered = self._grade_in_a_fork(vm, keeps_processes=True)
            if not tampered:
                return grade
            # That reward cannot be trusted, but the files may earn one by themselves.
            grade, _ = self._grade_in_a_fork(vm, keeps_processes=False)
        except POLICY_FAULTS as error:
            return failed(error)
        return replace(grade, undone=_bounded([*tampered, *grade.undone]))

    @stalls.again_if_stalled
    def _grade_in_a_fork(self, vm: ManagedVm, *, keeps_processes: bool) -> tuple[Grade, list[str]]:
        """Return the grade, and the means that the policy's processes have written to meanwhile."""
        plain, rules = self._plain, means.Rules(self.evidence)
        with plain.fork_of(vm) as machine:
            guest = machine.guest
            if not keeps_processes:
                guest.launch([], _INIT_SECONDS, 0, is_init=True, cwd="/")
            left = list(logs.left_by_policy(guest)) if rules.is_work(means.GRADERS_LOGS) else []
            guest.seclude([TESTS, LOGS], _locked_folders(rules.evidence))
            # The watch begins first, so that no write can fall between it and the list of changes.
            guest.inspector.start_watch()
            plan = Plan(rules, guest, plain.user)
            undoing.undo(plan, rules, guest, partial(plain.templates.start, plain.task))
            plain.collect_in_seclusion(guest)
            grade = plain.run_tests(machine, left)
            tampered = plan.tampering(guest.inspector.end_watch())
        return replace(grade, undone=_bounded(plan.report())), list(tampered)


def _locked_folders(evidence: Evidence) -> list[str]:
    """Return the folders of the grader's Python, which become read-only to the policy's processes.

    A service writes bytecode there whenever it imports something new, and so could a cheat.
    """
    folders = {x for x in evidence.modules if places.python_folder(x)}
    return sorted(x for x in folders if folders.isdisjoint(places.parents(x)))


def _bounded(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(map(encodable, paths)))[:_MAX_REPORTED])
