import copy
import gc
import os
import signal
import time
from unittest.mock import Mock

import gymnasium as gym
import pytest

from agentenv_gym import GuestError, Sandbox, load_tasks
from agentenv_gym.env.shell_env import runner_of
from agentenv_gym.episode import warm_up
from agentenv_gym.guest.constants import WARM_UP
from agentenv_gym.host import cpu
from agentenv_gym.tasks.task import spec_of
from agentenv_gym.tasks.templates import Templates
from tests.support import (
    SHELL,
    eventually,
    is_running,
    machine_of,
    output,
    pays_if,
    vmm_pid,
    write_task,
)

ALPHA, BETA = {"task": "alpha"}, {"task": "beta"}


@pytest.fixture(autouse=True)
def _idle_cpu(monkeypatch):
    """Other tests run beside these, and would keep standbys from starting."""
    monkeypatch.setattr(cpu, "has_idle_cpu", lambda: True)


def prepared(env):
    """Think until all of an env's standbys are ready."""
    runner = runner_of(env.unwrapped)
    assert eventually(lambda: not runner.is_prefetching, 900)
    return runner._standby


def standby_of(env):
    return prepared(env)._for_reset.vm


def grader_of(env):
    return prepared(env)._for_grader.vm


def has_none_after_thinking(env):
    time.sleep(1)
    spare = runner_of(env.unwrapped)._standby._for_reset
    return not (spare and (spare._stage_lock.locked() or spare.stages_done))


@pytest.mark.conformance
def test_a_reset_takes_the_vm_that_was_restored_while_the_model_thought(make):
    env = make().unwrapped
    env.reset(options=ALPHA)
    random = env.step("touch left; head -c 16 /dev/urandom | od -An")[0]
    old, ready = vmm_pid(env.sandbox), vmm_pid(standby_of(env))
    before = env.stats()
    assert (before["standbys"]["ready"], before["cpu"]["allocated"]) == (2, 1)
    time.sleep(2)
    env.reset(options=ALPHA)
    assert vmm_pid(env.sandbox) == ready and eventually(lambda: not is_running(old))
    assert env.stats()["standbys"]["hits"] == before["standbys"]["hits"] + 1
    started, seen = time.time(), float(env.step("echo $EPOCHREALTIME")[0])
    assert started - 1 < seen < time.time() + 1
    assert env.step("ls")[0] == ""
    assert env.step("head -c 16 /dev/urandom | od -An")[0] != random


@pytest.mark.usefixtures("any_machine")
def test_stats_count_neither_a_standby_that_starts_nor_a_vm_that_ends(make):
    env = make().unwrapped
    for _ in range(2):
        env.reset(options=ALPHA)
        while runner_of(env).is_prefetching:
            stats = env.stats()
            assert (sum(stats["vms"].values()), stats["cpu"]["allocated"]) == (1, 1)


@pytest.mark.usefixtures("any_machine")
def test_a_standby_runs_once_it_is_taken_without_waiting_for_a_step(make):
    env = make(pause_after=None)
    env.reset(options=ALPHA)
    ready = standby_of(env)
    env.reset(options=ALPHA)
    assert eventually(lambda: ready.lifecycle.state == "running", 60)


@pytest.mark.usefixtures("any_machine")
def test_standbys_follow_the_seed_and_do_not_change_it(make):
    env, plain = make().unwrapped, make(standby=False).unwrapped
    for task in "alpha", "beta", "gamma":
        plain.reset(options={"task": task})
    assert env.reset(seed=3) == plain.reset(seed=3)
    for _ in range(4):
        ready = standby_of(env)
        assert env.reset() == plain.reset() and env.sandbox._vm is ready
    assert has_none_after_thinking(plain)


@pytest.mark.usefixtures("any_machine")
def test_after_a_wrong_guess_there_is_no_standby_until_a_right_one(make):
    env = make().unwrapped
    env.reset(options=ALPHA)
    wrong = vmm_pid(standby_of(env))
    assert env.reset(options=BETA)[1]["task_id"] == "beta"
    assert not is_running(wrong) and has_none_after_thinking(env)
    env.reset(options=BETA)
    assert is_running(vmm_pid(standby_of(env)))


@pytest.mark.usefixtures("any_machine")
def test_a_standby_that_was_killed_costs_no_episode(make):
    env = make()
    env.reset(options=ALPHA)
    vmm = machine_of(standby_of(env)).vmm
    os.kill(vmm.pid, signal.SIGKILL)
    assert eventually(vmm.has_exited)
    env.reset(options=ALPHA)
    assert env.step("echo on")[0] == "on\n"


@pytest.mark.usefixtures("any_machine")
def test_a_fork_has_no_standby_until_it_resets(make, closing):
    env = make()
    env.reset(options=ALPHA)
    parents = standby_of(env)
    twin = closing(copy.deepcopy(env))
    assert has_none_after_thinking(twin)
    twin.reset(options=ALPHA)
    assert parents not in (twin.unwrapped.sandbox._vm, standby_of(twin))


@pytest.mark.usefixtures("any_machine")
def test_a_standby_ends_when_it_has_waited_for_suspend_after(make):
    env = make(suspend_after=1)
    env.reset(options=ALPHA)
    pid = vmm_pid(standby_of(env))
    assert eventually(lambda: not is_running(pid), 60)
    env.reset(options=ALPHA)
    assert env.step("echo on")[0] == "on\n"


@pytest.mark.exhaustive
def test_a_standby_is_the_first_to_go_when_memory_is_short(new_cache, make, closing):
    limits = {"cache_dir": new_cache, "memory_budget_mib": 512}
    env = make(**limits).unwrapped
    env.reset(options=ALPHA)
    pid = vmm_pid(standby_of(env))
    crowd = [closing(Sandbox(**limits)) for _ in range(3)]
    for box in crowd:
        output(box, "exec 7< <(dd if=/dev/zero bs=160M count=1); head -c 1 <&7")
    assert eventually(lambda: not is_running(pid), 60)
    env.reset(options=ALPHA)
    assert has_none_after_thinking(env)


@pytest.mark.parametrize("ending", ["closed", "closed during the start", "dropped"])
@pytest.mark.usefixtures("any_machine")
def test_a_standby_ends_with_its_env(tasks, ending):
    env = gym.make(SHELL, tasks=tasks)
    env.reset(options=ALPHA)
    spare = runner_of(env.unwrapped)._standby._for_reset
    if ending == "closed during the start":
        assert eventually(lambda: spare._stage_lock.locked() or spare.vm, 60)
        env.close()
        assert eventually(lambda: spare.vm, 300)
        pids = [vmm_pid(spare.vm)]
    else:
        pids = [vmm_pid(standby_of(env)), vmm_pid(grader_of(env))]
    if ending == "closed":
        env.close()
    elif ending == "dropped":
        del env, spare
    assert eventually(lambda: gc.collect() >= 0 and not any(map(is_running, pids)))


@pytest.mark.usefixtures("stand_in")
def test_standbys_last_as_long_as_their_episode_takes_steps(make):
    env = make(suspend_after=2)
    env.reset(options=ALPHA)
    ready = standby_of(env), grader_of(env)
    until = time.monotonic() + 4
    while time.monotonic() < until:
        env.step("sleep 0.2")
    assert [vm.state() for vm in ready] == ["standby"] * 2


@pytest.mark.usefixtures("stand_in")
def test_prefetching_stops_between_two_stages_when_no_cpu_is_idle(make, monkeypatch):
    env = make().unwrapped
    standby = runner_of(env)._standby
    monkeypatch.setattr(cpu, "has_idle_cpu", lambda: not standby._for_grader.stages_done)
    env.reset(options=ALPHA)
    assert eventually(lambda: standby._for_grader.stages_done, 60)
    assert has_none_after_thinking(env) and standby._for_grader.stages_done == 1
    env.step("echo alpha >/app/answer")
    assert env.step("submit")[1] == 1


@pytest.mark.usefixtures("any_machine")
def test_each_grading_takes_a_grader_of_its_own_that_was_restored_ahead(make, monkeypatch):
    env = make().unwrapped
    env.reset(options=ALPHA)
    monkeypatch.delattr(Templates, "start_grader")
    first = grader_of(env)
    assert env.grade().reward == 0 and first.state() == "closed"
    second = grader_of(env)
    env.step("echo alpha >/app/answer")
    assert env.step("submit")[1] == 1 and second.state() == "closed"
    assert prepared(env)._for_grader is None


@pytest.mark.usefixtures("any_machine")
def test_an_unused_grader_serves_the_same_task_and_no_other(make):
    env = make().unwrapped
    env.reset(options=ALPHA)
    alphas = grader_of(env)
    env.reset(options=ALPHA)
    assert grader_of(env) is alphas
    env.reset(options=BETA)
    assert alphas.state() == "closed" and grader_of(env).state() == "standby"
    env.step("echo beta >/app/answer")
    assert env.step("submit")[1] == 1


@pytest.mark.parametrize("fault", ["killed", "crashes when it wakes"])
@pytest.mark.usefixtures("stand_in")
def test_a_broken_standby_grader_costs_no_reward(make, monkeypatch, fault):
    env = make()
    env.reset(options=ALPHA)
    machine = machine_of(grader_of(env))
    if fault == "killed":
        os.kill(machine.vmm.pid, signal.SIGKILL)
    else:
        monkeypatch.setattr(machine, "wake", Mock(side_effect=GuestError("the guest crashed")))
    env.step("echo alpha >/app/answer")
    _, reward, _, _, info = env.step("submit")
    assert (reward, info["error"]) == (1, "")


@pytest.mark.parametrize("keywords", [{"standby": False}, {"reward_fn": lambda box, task: 1}])
@pytest.mark.usefixtures("stand_in")
def test_no_grader_is_restored_that_is_not_wanted(make, keywords):
    env = make(**keywords)
    env.reset(options=ALPHA)
    assert prepared(env)._for_grader is None


# What a process can learn of its container's past. It starts no other process before it has looked.
TRACES = """
    echo $$ $LINENO $? $(</proc/sys/kernel/ns_last_pid) $(</sys/fs/cgroup/pids.peak); hash; jobs
    echo /proc/[0-9]*; env | sort; cut -d' ' -f2,3 /proc/mounts; cat /proc/net/dev /proc/sysvipc/*
    stat -c '%n %X %Y' /etc /tmp /root /usr/bin/ls /usr/bin/git
    find / /dev/shm -xdev -regex '/usr\\|/var' -prune -o -print | sort
"""


@pytest.mark.conformance
@pytest.mark.slow
def test_warming_up_leaves_no_trace_for_the_policy_or_the_grader(make, tmp_path):
    test = f"# git python3 tar\n{TRACES}\n{pays_if('true')}"
    env = make(tasks=write_task(tmp_path / "task", test=test)).unwrapped
    seen = []
    for is_warm in False, True:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cpu, "has_idle_cpu", lambda is_warm=is_warm: is_warm)
            spares = prepared(env)._spares() if is_warm else []
            env.reset()
            spares += prepared(env)._spares() if is_warm else []
            assert all(spare.stages_done > 4 for spare in spares) and bool(spares) == is_warm
            seen.append([env.sandbox.changes(), env.step(TRACES)[0]])
            assert env.step("submit")[1] == 1
            seen[-1].append(env.last_grade.output)
    assert seen[0] == seen[1] and all("/etc/passwd" in text for text in seen[0][1:])


@pytest.mark.slow
def test_a_policy_is_warmed_up_by_its_instruction_and_only_a_grader_by_the_tests(tmp_path):
    folder = write_task(tmp_path / "task", test="jq . x", instruction="Use Git and Python.")
    task = spec_of(*load_tasks(folder))

    def programs(exercises):
        scripts = {each.args[0] for each in exercises if hasattr(each, "args")}
        return {name for name, script in warm_up._PROGRAMS.items() if script in scripts}

    assert programs(warm_up.for_policy(task)) == {"git", "python3"}
    assert programs(warm_up.for_grader(task)) == {"jq"}


def test_every_exercise_works_in_the_default_image(box):
    container = machine_of(box).guest.service(WARM_UP)
    warm_up._move_files(container)
    lacking = {"jq", "pytest"}
    scripts = [script for name, script in warm_up._PROGRAMS.items() if name not in lacking]
    scripts = [f"{x} || [ $? = 1 ]" if x.startswith("diff") else x for x in scripts]
    for script in *warm_up._COMMON_STEPS, *scripts, "./test.sh":
        result = container.run_in_shell(script.encode(), 300.0, 1000)
        assert result.exit_code == 0, (script, result.output)
    assert box.changes() == {}
