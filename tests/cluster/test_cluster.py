"""Vector envs and builds on a Ray cluster of two nodes."""

import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

from agentenv_gym import AgentVectorEnv, Sandbox, Snapshot, Task
from agentenv_gym.cluster import ray_internals
from agentenv_gym.storage.stores import open_store
from tests.ray_cluster import two_nodes
from tests.support import ROOT, SHELL, History, command, eventually, output, pays_if, write_task


@pytest.fixture(scope="module")
def cluster(s3_server, shared_ray):
    """One cluster for all of these tests. The last one kills a node."""
    shared_ray.stop()
    with two_nodes(driver_has_vmm=True) as nodes:
        yield nodes


@pytest.fixture
def s3(cluster):
    return os.environ["AGENTENV_STORE"]


@pytest.fixture
def roomy(cluster):
    return cluster.folder


class Located(History):
    @property
    def cache(self):
        return Path(os.environ["AGENTENV_CACHE_DIR"]).name

    @property
    def pid(self):
        return os.getpid()


def start(tasks, size, **keywords):
    def env_fn():
        return Located(gym.make(SHELL, tasks=tasks, **keywords))

    envs = AgentVectorEnv(env_fn, size, autoreset_mode="Disabled")
    envs.reset(options={"task": "alpha"})
    return envs


@pytest.mark.slow
def test_slots_spread_and_fork_and_reset_across_nodes(cluster, tasks, s3, roomy):
    config = ROOT / "configs" / "cluster-s3.toml"
    with start(tasks, 2, config=config, vcpus=1, memory_mib=512) as envs:
        caches = envs.get_attr("cache")
        assert sorted(caches) == ["cache", "other"]
        # Booted, with the image, started bare, and with the task: each was built on one node only.
        assert len(list(open_store(s3).list("templates/"))) == 4
        assert not (roomy / "other" / "system").exists()
        envs.step(["name=a; sleep 999 &", "name=b; sleep 999 &"])
        envs.fork([1, 0])
        look = ["kill -0 $! && echo $name"] * 2
        assert list(envs.step(look)[0]) == ["2:b\n", "2:a\n"]
        assert list(open_store(s3).list("snapshots/")) == []
        first, second = envs.snapshot(labels={"run": "x"})
        envs.reset(options={"snapshot": [second, first.id]})
        assert list(envs.step(look)[0]) == ["3:a\n", "3:b\n"]
        far = caches.index("other")
        (late,) = envs.snapshot([far], labels={"run": "x"})
    assert set(Snapshot.list(labels={"run": "x"})) == {first, second, late}
    late.persist()
    with Sandbox.restore(late) as box:
        assert output(box, "echo $name") == "ab"[far] + "\n"
    with start(tasks, 2, store=roomy / "folder") as envs:
        assert envs.get_attr("cache") == ("cache", "cache")


@pytest.mark.exhaustive
def test_forks_cross_nodes_after_the_nodes_agents_and_an_actor_were_killed(cluster, tasks):
    with start(tasks, 2) as envs:
        caches = envs.get_attr("cache")
        nodes = [psutil.Process(ray_internals.raylet_pid(node)) for node in cluster.nodes]
        processes = [each for node in nodes for each in node.children(recursive=True)]
        agents = [each for each in processes if each.name().startswith("ray::NodeAgent")]
        assert len(agents) == 2
        for process in *agents, psutil.Process(envs.get_attr("pid")[caches.index("other")]):
            process.kill()
        assert envs.step(["true"] * 2)[4]["env_error"].sum() == 1
        envs.reset(options={"task": "alpha"})
        assert envs.get_attr("cache") == caches
        envs.step(["name=a", "name=b"])
        envs.fork([1, 0])
        assert [text[-2] for text in envs.step(["echo $name"] * 2)[0]] == ["b", "a"]


@pytest.mark.exhaustive
def test_a_task_that_was_made_in_python_is_played_on_every_node(cluster):
    files = {"environment/word": "blue", "tests/test.sh": pays_if("grep blue answer")}
    with start(Task("alpha", "Copy word to answer.", files=files), 2) as envs:
        assert sorted(envs.get_attr("cache")) == ["cache", "other"]
        envs.step(["cp word answer"] * 2)
        assert list(envs.step(["submit"] * 2)[1]) == [1.0, 1.0]


@pytest.mark.exhaustive
def test_a_suite_is_built_on_all_nodes_and_past_a_task_that_fails(cluster, tmp_path, roomy, s3):
    for name in "alpha", "beta", "broken":
        write_task(tmp_path / name, **{"environment/setup.sh": f"test {name} != broken"})
    before = len(list(open_store(s3).list("templates/")))
    built = command("tasks", "build", tmp_path, "--json", ray_warns=True)
    errors = {row["id"]: row["error"] for row in json.loads(built.stdout)}
    assert "setup.sh exited with 1" in errors.pop("broken") and errors == {"alpha": "", "beta": ""}
    assert len(list(open_store(s3).list("templates/"))) == before + 2
    assert list((roomy / "other").glob("remote/*")), "the second node has restored no template"


@pytest.mark.slow
def test_a_killed_node_ends_only_its_episodes_which_carry_on_elsewhere(cluster, tasks):
    with start(tasks, 4, checkpoint_every=1, max_steps=999) as envs:
        doomed = np.array(envs.get_attr("cache")) == "other"
        assert doomed.sum() == 2
        envs.step([f"name={slot}; word=alpha" for slot in range(4)])
        assert eventually(lambda: all(envs.step(["true"] * 4)[4]["checkpoint"]), 120)
        envs.send(["sleep 30" if lost else "true" for lost in doomed])
        cluster.kill_node(cluster.nodes[1])
        _, rewards, terminated, truncated, info = envs.recv(4)
        assert list(truncated) == list(info["env_error"]) == list(doomed)
        assert not rewards.any() and not terminated.any()
        envs.reset(options={"snapshot": info["checkpoint"], "reset_mask": doomed})
        assert envs.get_attr("cache") == ("cache",) * 4
        assert [each[0] for each in envs.get_attr("actions")] == [
            f"name={slot}; word=alpha" for slot in range(4)
        ]
        observations = envs.step(["echo $word >answer; echo $name"] * 4)[0]
        assert [text.partition(":")[2] for text in observations] == ["0\n", "1\n", "2\n", "3\n"]
        assert list(envs.step(["submit"] * 4)[1]) == [1.0] * 4
