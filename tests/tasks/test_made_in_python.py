import dataclasses
import pickle

import pytest

from agentenv_gym import InvalidTask, Task, load_tasks, split_tasks
from agentenv_gym.tasks.format import in_memory
from agentenv_gym.tasks.task import spec_of
from tests.support import pays_if, play, printed_by, write_task

SEPARATE = {"artifacts": ["/app/answer"], "verifier": {"environment_mode": "separate"}}


def asking_for(word, name="say", **files):
    test = pays_if(f'[ "$(< /app/answer)" = {word} ]')
    return Task(name, "Say the word.", config=SEPARATE, files={"tests/test.sh": test} | files)


def test_it_is_played_with_its_files_by_a_process_that_has_only_its_pickle(tmp_path):
    files = {
        "environment/bin/word": b"#!/bin/sh\necho blue",
        "environment/setup.sh": "bin/word >word",
        "tests/test.sh": pays_if('[ "$(< /app/answer)" = blue ] && [ -s /tests/large ]'),
        "tests/large": bytes(1 << 20),
    }
    task = Task("colours/1", "Copy word to answer.", {"level": 2}, config=SEPARATE, files=files)
    (tmp_path / "task").write_bytes(pickle.dumps(task))
    code = """
        import pickle, sys
        from agentenv_gym import ShellEnv
        with ShellEnv(pickle.load(open(sys.argv[1], "rb"))) as env:
            for script in "cp word answer", "true":
                instruction, info = env.reset()
                env.step(script)
                print(info["task_id"], instruction, env.step("submit")[1])
    """
    assert printed_by(code, tmp_path / "task").splitlines() == [
        "colours/1 Copy word to answer. 1.0",
        "colours/1 Copy word to answer. 0.0",
    ]


@pytest.mark.exhaustive
def test_its_dockerfile_is_built(image_map, make):
    dockerfile = "FROM busybox\nCOPY word /app/\nWORKDIR /app"
    files = {"environment/Dockerfile": dockerfile, "environment/word": "blue"}
    task = Task("built", "Copy.", files=files | {"tests/test.sh": pays_if("grep blue answer")})
    assert play(make(tasks=task, image_map=image_map), "cp word answer").reward == 1.0


@pytest.mark.usefixtures("any_machine")
def test_a_reward_function_gets_its_metadata_and_needs_no_files(make):
    def reward_fn(sandbox, task):
        return float(sandbox.read_file("answer").strip() in task.metadata["right"])

    env = make(tasks=[Task("say", "Say a colour.", {"right": {b"blue"}})], reward_fn=reward_fn)
    assert [play(env, f"echo {word} >answer").reward for word in ("blue", "dog")] == [1.0, 0.0]


@pytest.mark.usefixtures("any_machine")
def test_one_with_the_id_of_another_is_never_played_in_its_place(make, tmp_path):
    env = make(tasks=asking_for("blue"))
    assert env.reset(options={"task": asking_for("blue")})[1]["task_id"] == "say"
    for other in asking_for("red"), *load_tasks(write_task(tmp_path / "say")):
        with pytest.raises(InvalidTask, match="differs from the one that was given"):
            env.reset(options={"task": other})
    assert play(make(tasks=asking_for("red")), "echo red >answer").reward == 1.0


def test_it_mixes_with_loaded_tasks_and_equals_one_with_the_same_contents(tmp_path):
    made = [asking_for("blue", name) for name in ("c", "a")]
    tasks = load_tasks([*made, write_task(tmp_path / "b")])
    assert [task.id for task in tasks] == ["a", "b", "c"] and len(split_tasks(tasks, 1)[1]) == 1
    assert pickle.loads(pickle.dumps(made)) == made and len({*made, asking_for("blue", "a")}) == 2
    assert Task("a", "Do.", config={"metadata": {"level": 1}}).metadata == {"level": 1}


def test_dataclasses_replace_gives_a_loaded_task_another_id_and_instruction(tmp_path):
    (task,) = load_tasks(write_task(tmp_path / "task"))
    spec = spec_of(dataclasses.replace(task, id="other", instruction="Do."))
    assert (spec.id, spec.instruction, spec.tests) == ("other", "Do.", spec_of(task).tests)
    with pytest.raises(InvalidTask, match="make a new Task"):
        dataclasses.replace(task, files={})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"id": ""}, "id must be a str that is not empty"),
        ({"instruction": " "}, "'t': the instruction must be a str with some text"),
        ({"metadata": 3}, "metadata of task 't' must be a dict"),
        ({"config": "[agent]"}, "config must be a dict"),
        ({"config": {"enviroment": {}}}, "Did you mean 'environment'"),
        ({"config": {"agent": {"timeout": 5}}}, "'agent.timeout'. Did you mean 'timeout_sec'"),
        ({"config": {"agent": {"user": None}}}, "something that TOML cannot"),
        ({"config": {"environment": {"cpus": "many"}}}, "'t': config: environment.cpus = 'many'"),
        ({"config": {"environment": {"gpus": 1}}}, "GPUs are not supported"),
        ({"files": ["tests/test.sh"]}, "files must be a dict"),
        ({"files": {"data.csv": ""}}, "'data.csv', which must lie in environment/"),
        ({"files": {"tests/../../x": ""}}, "must lie in"),
        ({"files": {"/tests/test.sh": ""}}, "must lie in"),
        ({"files": {"tests/a": 5}}, "must be a str or bytes, not int"),
        ({"files": {"tests/a": "", "tests/a/b": ""}}, "'tests/a' as a file and as a folder"),
        ({"files": {"tests/a/b": "", "tests/a": ""}}, "'tests/a' as a file and as a folder"),
        ({"files": {"tests/" + "a" * 300: ""}}, "too long"),
        ({"files": {"environment/dockerfile": ""}}, "environment/dockerfile must be named"),
        ({"files": {"tests/a": bytes(100)}}, "100 bytes, and the limit is 99"),
    ],
)
def test_a_mistake_is_named(arguments, message, monkeypatch):
    monkeypatch.setattr(in_memory, "MAX_BYTES", 99)
    with pytest.raises(InvalidTask, match=message):
        Task(**{"id": "t", "instruction": "Do."} | arguments)
