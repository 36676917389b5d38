"""`agentenv-gym tasks check`, and its report."""

import itertools
import json

import pytest

from agentenv_gym import InvalidArgument, InvalidTask, load_tasks
from agentenv_gym.settings import Settings
from agentenv_gym.tasks.checking import trials
from agentenv_gym.tasks.grading import grader
from agentenv_gym.tasks.task import spec_of
from agentenv_gym.tasks.templates import Templates
from tests.support import command, pays_if, write_task


def solved(folder, solution=None, test=None):
    solve = solution or f"echo {folder.name} >/app/answer"
    return write_task(folder, "", test, **{"solution/solve.sh": solve})


@pytest.mark.exhaustive
def test_a_check_resumes_from_its_report_and_the_report_keeps_the_sound_tasks(tmp_path):
    def check():
        done = command("tasks", "check", suite, "--report", report, "--repeats=1", "--no-audit")
        return done, {row["id"]: row["verdict"] for row in json.loads(report.read_text())}

    suite, report = tmp_path / "suite", tmp_path / "report.json"
    solved(suite / "good")
    solved(suite / "free", test=pays_if("true"))
    solved(suite / "hard", "echo no such tool; exit 9")
    write_task(suite / "unsolved")
    write_task(suite / "gpu", "[environment]\ngpus = 1")
    done, verdicts = check()
    assert verdicts == {
        "good": "ok",
        "free": "wrong",
        "hard": "wrong",
        "unsolved": "unsolved",
        "gpu": "refused",
    }
    assert done.returncode == 1 and done.stdout.endswith("1 ok, 4 failed\n")
    for said in (
        "empty episode scored 1, not 0",
        "exited with 9:\n       no such",
        "has no solution",
    ):
        assert said in done.stdout
    assert "Checked 4 of 4" in done.stderr
    assert [task.id for task in load_tasks(report)] == ["good"]

    solved(suite / "hard")
    done, verdicts = check()
    assert "Checked 1 of 1" in done.stderr and verdicts["hard"] == "ok"
    (suite / "good/tests/test.sh").write_text("true")
    with pytest.raises(InvalidTask, match=r"good has changed since .*report\.json"):
        load_tasks(report)
    assert [task.id for task in load_tasks(report, skip_unsupported=True)] == ["hard"]


@pytest.mark.slow
def test_a_grader_that_is_only_sometimes_right_is_flaky(tmp_path, monkeypatch):
    # A grader that tosses a coin would make this test flaky too, so the host holds the coin.
    def run_tests(self, machine, logs, run=grader.Grader.run_tests):
        machine.guest.write_file("/turn", b"%d" % next(turns))
        return run(self, machine, logs)

    turns = itertools.count()
    monkeypatch.setattr(grader.Grader, "run_tests", run_tests)
    test = pays_if("test -e /app/answer && [ $(</turn) -gt 3 ]")
    (task,) = load_tasks(solved(tmp_path / "task", test=test))
    row = trials.check(spec_of(task), Templates(Settings.load()), repeats=2)
    assert (row.verdict, row.all_rewards["solution"]) == ("flaky", [0, 0, 1, 1])
    assert row.failures[0].startswith("solution scored 0, 0, 1, 1, not always 1")


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "Invalid JSON"), ('[{"id": "a"}]', "Field required"), ('[{"format": 2}]', "Upgrade")],
)
def test_a_file_that_is_no_report_is_named_and_not_overwritten(text, message, tasks, tmp_path):
    (report := tmp_path / "report.json").write_text(text)
    with pytest.raises(InvalidArgument, match=message):
        load_tasks(report)
    assert message in command("tasks", "check", tasks, "--report", report).stderr
    assert report.read_text() == text
