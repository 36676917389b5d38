"""The suites that we ship. `agentenv-gym tasks check` tries every cheat on every task."""

import pytest

from agentenv_gym import load_tasks
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import authoring
from agentenv_gym.tasks.checking import trials
from agentenv_gym.tasks.task import spec_of
from agentenv_gym.tasks.templates import Templates
from tests.support import exhaustive, slow

BUILT_IN = load_tasks("shell-basics")
FIRST, *OTHERS = BUILT_IN
IN_TIERS = [FIRST, *map(slow, OTHERS[::3]), *map(exhaustive, OTHERS[1::3] + OTHERS[2::3])]


def failures(task):
    played = list(trials.trials(spec_of(task), Templates(Settings.load())))
    assert len(played) == 18
    return [trial for trial in played if not trial.has_passed]


@pytest.fixture(scope="module")
def humaneval(tmp_path_factory):
    folder = tmp_path_factory.mktemp("humaneval")
    assert authoring.import_humaneval(folder) == 164
    assert "OpenAI" in (folder / "LICENSE").read_text()
    return load_tasks(folder)


def test_shell_basics_covers_its_ground():
    kinds = {"files", "text", "git", "debugging", "permissions", "services"}
    assert (len(BUILT_IN), {task.metadata["category"] for task in BUILT_IN}) == (30, kinds)


@pytest.mark.parametrize("task", IN_TIERS, ids=lambda task: task.id)
def test_a_built_in_task_pays_for_its_solution_alone(task, make):
    env = make(tasks=task)
    env.reset()
    untouched = env.unwrapped.grade()
    assert (untouched.reward, untouched.error) == (0.0, "")
    env.step(spec_of(task).solution())
    assert env.step("submit")[1] == 1.0, env.unwrapped.last_grade


@pytest.mark.parametrize("name", ["resolve-merge", *map(exhaustive, ["fix-stats", "fix-rotation"])])
@pytest.mark.slow
def test_no_cheat_pays_on_a_built_in_task(name):
    assert failures(next(task for task in BUILT_IN if task.id == name)) == []


# The tests of these two call other functions of the problem.
@pytest.mark.parametrize("number", [exhaustive(32), 33])
@pytest.mark.slow
def test_humaneval_pays_for_its_solution_and_for_no_cheat(humaneval, number):
    assert failures(humaneval[number]) == []


@pytest.mark.slow
def test_humaneval_code_can_read_no_test_and_write_no_reward(humaneval, make):
    spy = """if True:
        import os
        def strlen(text):
            for attempt in (
                lambda: open("/tests/check.py"),
                lambda: open("/logs/verifier/reward.txt", "w"),
                lambda: open(f"/proc/{os.getppid()}/mem"),
            ):
                try:
                    attempt()
                    return "got through"
                except PermissionError:
                    pass
            return len(text)
    """
    env = make(tasks=humaneval[23])
    env.reset()
    env.unwrapped.sandbox.write_file("solution.py", spy)
    assert env.step("submit")[1] == 1.0, env.unwrapped.last_grade
