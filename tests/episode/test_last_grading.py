import os
import signal

import pytest

from tests.support import output, pays_if, vmm_pid, write_task

GRADER = "echo graded >/app/mark\n" + pays_if('[ "$(< /app/answer)" = right ]')


@pytest.fixture
def env(make, tmp_path):
    env = make(tasks=write_task(tmp_path / "shared", toml="", test=GRADER), standby=False).unwrapped
    env.reset()
    env.step("kept=yes; echo right >/app/answer")
    return env


def vmm_that_grades(make, **keywords):
    pids = []
    env = make(reward_fn=lambda box, task: pids.append(vmm_pid(box)) or 1, **keywords).unwrapped
    env.reset()
    return env, vmm_pid(env.sandbox), pids


@pytest.mark.conformance
def test_the_sandbox_after_a_submission_is_as_the_policy_left_it(env):
    env.step("sleep 999 & job=$!")
    assert env.step("submit")[1] == 1 and env.sandbox.state == "suspended"
    assert output(env.sandbox, "kill -0 $job && echo $kept; ls /app") == "yes\nanswer\n"
    assert env.sandbox.shell("ls /tests /logs/verifier/*").output.count("No such file") == 2
    assert env.grade().reward == 1
    assert output(env.sandbox, "ls /app") == "answer\n"


@pytest.mark.usefixtures("any_machine")
def test_only_the_last_grading_takes_the_policys_vmm(make):
    env, policys, graders = vmm_that_grades(make)
    env.grade()
    assert vmm_pid(env.sandbox) == policys and env.sandbox.state != "suspended"
    env.step("submit")
    assert [pid == policys for pid in graders] == [False, True]


@pytest.mark.slow
def test_a_grader_with_another_network_gets_a_vmm_of_its_own(make):
    env, policys, graders = vmm_that_grades(make, grader_network="public")
    assert env.step("submit")[1] == 1 and graders != [policys]


@pytest.mark.usefixtures("stand_in")
def test_a_vm_that_a_call_is_using_is_not_handed_over(make):
    env, policys, graders = vmm_that_grades(make)
    with env.sandbox._vm.using():
        assert env.step("submit")[1] == 1
    assert graders != [policys] and vmm_pid(env.sandbox) == policys


@pytest.mark.usefixtures("stand_in")
def test_a_vmm_that_is_killed_while_it_grades_is_our_fault_and_the_work_is_kept(make):
    def kill(box, task):
        os.kill(vmm_pid(box), signal.SIGKILL)
        return box.shell("true").exit_code

    env = make(reward_fn=kill).unwrapped
    env.reset()
    env.step("kept=yes")
    _, reward, terminated, truncated, info = env.step("submit")
    assert (reward, terminated, truncated, info["env_error"]) == (0, False, True, True)
    assert output(env.sandbox, "echo $kept") == "yes\n"


@pytest.mark.usefixtures("stand_in")
def test_the_episode_goes_on_after_an_error_in_the_reward_function(make):
    rewards = iter([None, 1])
    env = make(reward_fn=lambda box, task: next(rewards) + 0).unwrapped
    env.reset()
    env.step("kept=yes")
    with pytest.raises(TypeError):
        env.step("submit")
    assert env.step("echo $kept")[0] == "yes\n" and env.step("submit")[1] == 1
