import os

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

from agentenv_gym import AgentVectorEnv, InvalidArgument, InvalidState, InvalidTask
from tests.support import SHELL, History, exhaustive

SOLVE = "for word in alpha beta gamma; do echo $word; done | sed -n 2p >answer"


def assert_same(ours, theirs):
    np.testing.assert_equal(ours, theirs)
    assert data_equivalence(ours, theirs, exact=True)


# In every tier, `make test-integrations` runs all three modes on the oldest Gymnasium.
@pytest.mark.gymnasium
@pytest.mark.parametrize(
    "mode",
    [AutoresetMode.NEXT_STEP, *map(exhaustive, [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])],
    ids=lambda mode: mode.name,
)
@pytest.mark.slow
def test_it_matches_sync_vector_env_step_for_step(make_vec, mode):
    ours = make_vec(3, autoreset_mode=mode, max_episode_steps=3)
    theirs = make_vec(
        3, vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode}, max_episode_steps=3
    )
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert ours.metadata == theirs.metadata
    assert_same(ours.reset(seed=1), theirs.reset(seed=1))
    actions, rewards, endings = [SOLVE, "submit", "cat answer", "echo é; false", "ls"], 0, set()
    for number in range(8):
        batch = [actions[(number + shift) % 5] for shift in (0, 4, 2)]
        step = ours.step(batch)
        assert_same(step, theirs.step(batch))
        rewards, done = rewards + step[1].sum(), step[2] | step[3]
        endings |= {"terminated"} if step[2].any() else set()
        endings |= {"truncated"} if step[3].any() else set()
        if done.any() and (mode is AutoresetMode.DISABLED or number == 6):
            assert_same(*(envs.reset(options={"reset_mask": done}) for envs in (ours, theirs)))
    assert rewards > 0 and endings == {"terminated", "truncated"}
    assert ours.np_random_seed == theirs.np_random_seed == (1, 2, 3)


@pytest.mark.gymnasium
def test_vector_wrappers_and_numeric_spaces_work(tasks, ray_running, closing):
    def env_fn():
        env = gym.make(SHELL, tasks=tasks / "beta")
        env = gym.wrappers.TransformAction(
            env, [SOLVE, "submit"].__getitem__, gym.spaces.Discrete(2)
        )
        space = gym.spaces.Box(0, 99, (1,), np.float32)
        return gym.wrappers.TransformObservation(env, lambda x: np.float32([len(x)]), space)

    inner = closing(AgentVectorEnv(env_fn, 2))
    envs = gym.wrappers.vector.RecordEpisodeStatistics(inner)
    assert envs.reset()[0].tolist() == [[26.0], [26.0]]
    envs.step(np.array([0, 0]))
    observations, *_, info = envs.step(np.array([1, 0]))
    assert observations in envs.observation_space and observations.flags.writeable
    assert (info["episode"]["r"][0], info["_episode"].tolist()) == (1.0, [True, False])
    inner.send(np.array([0]), env_ids=[1])
    assert inner.recv()[0].shape == (1, 1)
    assert inner.recv(timeout=0)[0].shape == (0, 1)


@pytest.mark.slow
def test_options_go_to_each_slot_for_one_reset(make_vec):
    envs = make_vec(2)
    options = {"task": ["gamma", "alpha"], "reset_mask": np.array([True, True])}
    observations, info = envs.reset(seed=[3, None], options=options)
    assert (observations.dtype, observations.shape) == (object, (2,))
    assert list(info["task_id"]) == ["gamma", "alpha"]
    assert list(options) == ["task", "reset_mask"]
    envs.reset(seed=1, options={"task": "alpha"})
    envs.step(["submit"] * 2)
    after = envs.step(["ignored"] * 2)[4]["task_id"]
    assert list(after) == list(envs.reset(seed=1)[1]["task_id"]) != ["alpha"] * 2


def test_call_get_attr_set_attr_render_and_grade(make_vec):
    envs = make_vec(2, render_mode="ansi")
    envs.reset(options={"task": "beta"})
    envs.step([SOLVE, "echo hi"])
    envs.set_attr("note", ["left", "right"])
    envs.set_attr("shared", "both")
    assert envs.get_attr("note") == ("left", "right")
    assert envs.call("get_wrapper_attr", "shared") == ("both", "both")
    assert envs.render()[1] == "Write beta to /app/answer.\n$ echo hi\nhi\n"
    assert [grade.reward for grade in envs.grade([1, 0])] == [0.0, 1.0]
    assert [grade.reward for grade in envs.get_attr("last_grade")] == [1.0, 0.0]
    with pytest.raises(AttributeError, match="nothing"):
        envs.get_attr("nothing")
    with pytest.raises(InvalidState, match="Sandbox cannot be pickled"):
        envs.get_attr("sandbox")
    assert list(envs.step(["echo on"] * 2)[0]) == ["on\n"] * 2


@pytest.mark.parametrize("vms_per_actor", [1, 3])
@pytest.mark.slow
def test_a_slow_slot_holds_no_other_up(make_vec, vms_per_actor):
    envs = make_vec(3, vms_per_actor=vms_per_actor, step_timeout=999)
    envs.send_reset([2, 0, 1], options={"task": ["gamma", "alpha", "beta"]})
    assert list(envs.recv(3)[4]["task_id"]) == ["alpha", "beta", "gamma"]
    envs.send(["sleep 999", "echo two", "echo zero"], env_ids=[1, 2, 0])
    observations, rewards, *_, info = envs.recv(min_count=2)
    assert (list(observations), list(info["env_id"])) == (["zero\n", "two\n"], [0, 2])
    assert len(rewards) == len(info["exit_code"]) == 2
    nothing = envs.recv(timeout=0.1)[4]
    assert {key: len(value) for key, value in nothing.items()} == dict.fromkeys(info, 0)
    assert list(envs.fork([2, 1, 2])[0]) == ["two\n", "Write beta to /app/answer.", "two\n"]
    envs.reset(options={"reset_mask": np.array([False, False, True])})
    for call in (
        lambda: envs.send(["ls"], [1]),
        lambda: envs.step(["ls"] * 3),
        lambda: envs.fork([1, 1, 2]),
        lambda: envs.fork([0, 0, 2]),
        lambda: envs.snapshot([1]),
    ):
        with pytest.raises(InvalidState, match="slot 1 is busy"):
            call()
    with pytest.raises(InvalidState, match="would wait for ever"):
        envs.recv(2)


@pytest.mark.slow
def test_reset_drops_what_was_in_flight(make_vec):
    envs = make_vec(1)
    envs.reset()
    envs.send(["sleep 1; echo stale"])
    envs.reset()
    assert list(envs.step(["echo fresh"])[0]) == ["fresh\n"]


@pytest.mark.exhaustive
def test_past_four_vms_per_cpu_they_are_packed(tasks, ray_running, closing):
    import ray

    def env_fn():
        env = gym.make(SHELL, tasks=tasks)
        env.pid = os.getpid()
        return env

    cpus = int(ray.cluster_resources()["CPU"])
    if cpus <= 4:
        assert len(set(closing(AgentVectorEnv(env_fn, 8 * cpus)).get_attr("pid"))) == 4 * cpus
    assert len(set(closing(AgentVectorEnv(env_fn, 3)).get_attr("pid"))) == 3


def test_mistakes_are_named_and_change_nothing(make_vec, box):
    bare = box.snapshot()
    envs = make_vec(2, autoreset_mode="Disabled")
    with pytest.raises(InvalidState, match=r"slot 0 has no episode yet: call reset\(\)"):
        envs.step(["ls"] * 2)
    envs.reset()
    envs.step(["kept=0", "kept=1"])
    for call, kind, message in [
        (lambda: envs.step(["ls"]), InvalidArgument, "actions must have 2 values.*not 1"),
        (lambda: envs.step("ls"), InvalidArgument, "must be a batch of 2"),
        (lambda: envs.step({"kept=": 1, ":": 2}), InvalidArgument, "must be a batch of 2"),
        (lambda: envs.send_reset(options={"reset_mask": [True] * 2}), InvalidArgument, "env_ids"),
        (lambda: envs.reset(options={"snapshot": [None, bare]}), InvalidArgument, "no episode"),
        (lambda: envs.step(None), InvalidArgument, "must be a batch of 2"),
        (lambda: envs.step(["kept=", 5]), InvalidArgument, "slot 1 must be a str"),
        (lambda: envs.send(["ls"], [2]), InvalidArgument, "the slots are 0 to 1"),
        (lambda: envs.send(["ls"] * 2, [0, 0]), InvalidArgument, "names a slot twice"),
        (lambda: envs.fork([0]), InvalidArgument, "sources must have 2 values"),
        (lambda: envs.fork([0, -1]), InvalidArgument, "not -1"),
        (lambda: envs.reset(seed=[1]), InvalidArgument, "seed must have 2 values"),
        (lambda: envs.reset(options={"task": ["alpha", "x"]}), InvalidTask, "unknown task 'x'"),
        (lambda: envs.reset(options={"reset_mask": [0, 1]}), InvalidArgument, "2 booleans"),
        (lambda: envs.call("reset"), InvalidArgument, "would bypass"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert list(envs.step(["echo $kept"] * 2)[0]) == ["0\n", "1\n"]
    envs.step(["submit", "true"])
    with pytest.raises(InvalidState, match="the episode in slot 0 has ended"):
        envs.step(["ls"] * 2)
    envs.close()
    envs.close()
    for call in lambda: envs.step(["ls"] * 2), envs.reset, envs.recv, envs.render:
        with pytest.raises(InvalidState, match="closed"):
            call()


@pytest.mark.gymnasium
def test_wrong_arguments_are_refused_by_the_constructor(make_vec):
    for call, message in [
        (lambda: make_vec(2, max_step=1), "Did you mean 'max_steps'"),
        (lambda: make_vec(0), "num_envs must be"),
        (lambda: make_vec(1, autoreset_mode="never"), "autoreset_mode must be one of"),
        (lambda: AgentVectorEnv(lambda: gym.make("CartPole-v1"), 1), "must return an AgentEnv"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            call()


@pytest.mark.slow
def test_a_wrappers_exception_arrives_as_itself_and_loses_no_result(tasks, ray_running, closing):
    envs = closing(AgentVectorEnv(lambda: History(gym.make(SHELL, tasks=tasks)), 2))
    envs.reset()
    with pytest.raises(ZeroDivisionError, match="the wrapper broke"):
        envs.step(["raise", "echo kept"])
    assert list(envs.recv()[0]) == ["1:kept\n"]
    assert list(envs.step(["echo on"] * 2)[0]) == ["1:on\n", "2:on\n"]
