import os
import signal

import gymnasium as gym
import numpy as np
import pytest

from agentenv_gym import AgentVectorEnv, HostError, InvalidState
from tests.support import SHELL, History, eventually, is_running

ACTOR, VMM = 0, 1


@pytest.fixture
def start(tasks, ray_running, closing):
    def make(size, mode="NextStep", **keywords):
        def env_fn():
            return History(gym.make(SHELL, tasks=tasks, **keywords))

        envs = closing(AgentVectorEnv(env_fn, size, autoreset_mode=mode))
        envs.reset(seed=0)
        return envs

    return make


def kill(envs, slot, victim):
    pids = envs.call("pids")[slot]
    os.kill(pids[victim], signal.SIGKILL)
    assert eventually(lambda: not is_running(pids[VMM]))


@pytest.mark.parametrize(
    ("victim", "lost"), [(VMM, [True, False, False]), (ACTOR, [True, True, False])]
)
def test_a_loss_truncates_only_its_own_episodes(start, victim, lost):
    envs = start(3, vms_per_actor=2)
    envs.step(["kept=yes"] * 3)
    kill(envs, 0, victim)
    observations, rewards, terminated, truncated, info = envs.step(["echo $kept"] * 3)
    assert list(truncated) == list(info["env_error"]) == list(map(bool, info["error"])) == lost
    assert not rewards.any() and not terminated.any()
    assert observations[2] == "2:yes\n" and list(info["step"]) == [2, 2, 2]
    assert list(envs.step(["true"] * 3)[4]["step"]) == [0 if each else 3 for each in lost]
    assert [text[2:] for text in envs.step(["echo on"] * 3)[0]] == ["on\n"] * 3


@pytest.mark.slow
def test_a_slot_that_was_idle_learns_of_its_loss_at_its_next_step(start):
    envs = start(2, "Disabled", vms_per_actor=2)
    actor = envs.call("pids")[0][ACTOR]
    envs.send(["sleep 30"], [0])
    os.kill(actor, signal.SIGKILL)
    assert list(envs.recv()[4]["env_error"]) == [True]
    envs.reset(options={"reset_mask": np.array([True, False])})
    with pytest.raises(HostError, match="lost with its Ray actor"):
        envs.fork([1, 1])
    observations, _, _, truncated, _ = envs.step(["echo on"] * 2)
    assert (observations[0], list(truncated)) == ("1:on\n", [False, True])


@pytest.mark.slow
def test_same_step_mode_reports_the_loss_and_starts_anew(start):
    envs = start(1, "SameStep")
    kill(envs, 0, ACTOR)
    observations, _, _, truncated, info = envs.step(["ls"])
    assert truncated[0] and info["final_info"]["env_error"][0] and not info["env_error"][0]
    assert observations[0].startswith("Write")
    assert envs.step(["echo on"])[0][0] == "1:on\n"


@pytest.mark.slow
def test_a_new_actor_carries_on_with_the_seed_and_the_attributes(start):
    envs = start(1)
    expected = [envs.reset()[1]["task_id"][0] for _ in range(6)]
    envs.reset(seed=0)
    envs.set_attr("note", "kept")
    kill(envs, 0, ACTOR)
    assert [envs.reset()[1]["task_id"][0] for _ in range(6)] == expected
    assert envs.get_attr("note") == ("kept",)


@pytest.mark.slow
def test_a_reset_that_keeps_failing_is_raised_or_masked(tasks, ray_running, closing):
    class Flaky(gym.Wrapper):
        is_broken = False

        def reset(self, **keywords):
            if self.is_broken:
                raise HostError("the disk is full")
            return super().reset(**keywords)

    envs = closing(AgentVectorEnv(lambda: Flaky(gym.make(SHELL, tasks=tasks)), 2))
    envs.reset()
    envs.step(["submit"] * 2)
    envs.set_attr("is_broken", [True, False])
    _, _, _, truncated, info = envs.step(["ls"] * 2)
    assert list(truncated) == list(info["env_error"]) == [True, False]
    with pytest.raises(HostError, match="cannot reset slot 0: the disk is full"):
        envs.reset()
    envs.set_attr("is_broken", False)
    assert list(envs.step(["ls"] * 2)[4]["step"]) == [0, 1]


def test_an_info_that_does_not_unpickle_is_an_error_for_its_slot_alone(tasks, ray_running, closing):
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    class Spoiling(gym.Wrapper):
        def step(self, action):
            *results, info = super().step(action)
            return *results, info | ({"bad": Unloadable()} if "spoil" in action else {})

    def env_fn():
        return Spoiling(gym.make(SHELL, tasks=tasks, vms_per_actor=2))

    envs = closing(AgentVectorEnv(env_fn, 2))
    envs.reset()
    with pytest.raises(InvalidState, match=r"slot 0 .* cannot be unpickled.*no number"):
        envs.step(["echo spoil", "echo kept"])
    assert list(envs.recv()[0]) == ["kept\n"]
    assert list(envs.step(["echo on"] * 2)[0]) == ["on\n"] * 2
