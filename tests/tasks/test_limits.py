"""No limit of ours turns right work into a silent 0."""

import itertools
import time
from unittest.mock import Mock

import pytest

from agentenv_gym.sandbox import Sandbox
from agentenv_gym.sandbox.idling import memory_budget
from agentenv_gym.sandbox.vm.machine import Machine
from agentenv_gym.tasks import grade as grades
from agentenv_gym.tasks.grading import diagnosis
from tests.support import SEPARATE, pays_if, play, write_task


@pytest.mark.slow
def test_the_reward_stands_however_much_the_grader_logs(tmp_path, make):
    test = """cd /logs/verifier; echo 1 >reward.txt; touch case{1..1200}.xml; echo note >a-note
        { echo first; head -c 20M /dev/zero; echo last; } | tee a-log"""
    grade = play(make(tasks=write_task(tmp_path / "task", "", test)))
    assert (grade.reward, grade.error, grade.files["a-note"]) == (1.0, "", b"note\n")
    assert "more-files-left-out.txt" in grade.files and len(grade.files) < 1010
    assert sum(map(len, grade.files.values())) < 17 << 20
    for text in grade.files["a-log"].decode(), grade.output:
        assert text.startswith("first\n") and text.endswith("last\n") and "bytes omitted" in text


def test_named_rewards_are_all_returned_and_the_key_picks_one(tmp_path, make_vec):
    test = """echo '{"correctness": 1, "speed": 0.25}' >/logs/verifier/reward.json"""
    envs = make_vec(2, tasks=write_task(tmp_path / "task", "", test), reward_key="speed")
    envs.reset()
    _, rewards, _, _, info = envs.step(["true", "submit"])
    assert list(rewards) == [0.0, 0.25] and list(info["_rewards"]) == [False, True]
    assert (info["rewards"]["correctness"][1], info["rewards"]["speed"][1]) == (1.0, 0.25)


@pytest.mark.parametrize(
    ("text", "reward", "error"),
    [
        (b'{"reward": 1, "speed": 0.5}', 0.5, ""),
        (b"0.75", 0.75, ""),
        (b'{"accuracy": 1}', 0.0, "none of ['accuracy'] is named 'speed'"),
        (b"{}", 0.0, "holds no reward"),
    ],
)
def test_a_reward_key_never_picks_a_reward_of_another_name(text, reward, error):
    grade = grades.from_file("reward.json", text, "speed")
    assert grade.reward == reward and error in grade.error and bool(error) == bool(grade.error)


@pytest.mark.usefixtures("any_machine")
def test_waiting_for_memory_to_wake_is_not_the_policys_time(tmp_path, make, monkeypatch):
    def after_a_wait(*arguments, admitted=memory_budget.admitted, **keywords):
        time.sleep(5)
        return admitted(*arguments, **keywords)

    env = make(tasks=write_task(tmp_path / "task", f"{SEPARATE}[agent]\ntimeout_sec = 4"))
    env.reset()
    env.unwrapped.sandbox.suspend()
    with monkeypatch.context() as patch:
        patch.setattr(memory_budget, "admitted", after_a_wait)
        assert env.step("echo task >answer")[2] is False
    assert env.step("submit")[1] == 1.0


@pytest.mark.slow
def test_a_policy_that_fills_its_disk_is_still_graded(tmp_path, make):
    env = make(tasks=write_task(tmp_path / "task", ""), disk_mib=32, memory_mib=192)
    assert play(env, "echo task >answer; ! cat /dev/zero >/fill").reward == 1.0


@pytest.mark.parametrize(
    ("test", "hint"),
    [
        ("tail /dev/zero", "raise memory_mib"),
        ("echo 0 >/logs/verifier/reward.txt; cat /dev/zero >/fill", "raise disk_mib"),
        ("curl http://packages.test/", 'set grader_network="task"'),
        ("curl http://localhost:9/; false", ""),
    ],
)
@pytest.mark.slow
def test_a_failed_grade_names_the_limit_that_it_met(test, hint, tmp_path, make, caplog):
    env = make(tasks=write_task(tmp_path / "task", "", pays_if(test)), disk_mib=32, memory_mib=192)
    grade = play(env)
    assert grade.reward == 0.0 and bool(grade.error) == bool(hint)
    assert hint in grade.error and hint in caplog.text


def test_shared_memory_has_the_size_that_is_set():
    with Sandbox(shm_mib=200) as box:
        assert box.run("df --output=size /dev/shm").output.split()[1] == str(200 << 10)


@pytest.mark.parametrize(("test", "warns"), [("true", False), ("false", True)])
def test_a_zero_from_a_grader_that_got_no_cpu_is_warned_of(
    test, warns, tmp_path, make, monkeypatch, caplog
):
    env = make(tasks=write_task(tmp_path / "task", SEPARATE, pays_if(test)))
    env.reset()
    monkeypatch.setattr(diagnosis, "_warned", set())
    monkeypatch.setattr(Machine, "queued_seconds", Mock(side_effect=itertools.count(step=999)))
    _, reward, _, _, info = env.step("submit")
    assert (reward, info["error"]) == (float(not warns), "")
    assert ("waiting for a CPU" in caplog.text) == warns
