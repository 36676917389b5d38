"""Tasks of several steps."""

import pytest

from agentenv_gym import InvalidTask, Task
from tests.support import command, pays_if, write_files

NAMES = "one", "two", "three"


def write_steps(folder, top="", tables=("", "", ""), **more):
    """Write a task each of whose steps pays for a file with the step's name."""
    steps = (f'[[steps]]\nname = "{x}"\n{table}\n' for x, table in zip(NAMES, tables, strict=True))
    files = {"task.toml": f"{top}\n{''.join(steps)}", "tests/test.sh": pays_if(". /tests/check")}
    for name in NAMES:
        files[f"steps/{name}/instruction.md"] = f"Make {name}."
        files[f"steps/{name}/tests/check"] = f"test -e {name}"
        files[f"steps/{name}/solution/solve.sh"] = f"touch {name}"
    return write_files(folder / "task", files | more)


def last_step(env, *actions):
    env.reset()
    for action in actions[:-1]:
        assert env.step(action)[1:3] == (0, False)
    _, reward, terminated, _, info = env.step(actions[-1])
    assert terminated
    return reward, info


def test_each_submission_grades_a_step_and_returns_the_next_instruction(tmp_path, make, closing):
    setup = {"steps/two/workdir/setup.sh": "cp given ready", "steps/two/workdir/given": "blue"}
    env = make(tasks=write_steps(tmp_path, **setup))
    assert env.reset()[0] == "Make one."
    assert env.step("word=kept; touch one; ls")[0] == "one\n"
    observation, reward, terminated, _, info = env.step("submit")
    assert (observation, reward, terminated, info["task_step"]) == ("Make two.", 0, False, 1)
    assert env.step("cat ready; echo $word; ls /tests 2>&-")[0] == "bluekept\n"
    fork, snapshot = closing(env.unwrapped.fork(1)[0]), env.unwrapped.snapshot()
    fork.step("rm one; touch two three")
    assert [fork.step("submit")[:3] for _ in range(2)] == [("Make three.", 0, False), ("", 1, True)]
    env.reset(options={"snapshot": snapshot})
    assert [env.step("submit")[1] for _ in range(2)] == [0, pytest.approx(1 / 3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top", "first", "actions", "reward"),
    [
        ('multi_step_reward_strategy = "final"', "", ["touch three", *["submit"] * 3], 1),
        ('multi_step_reward_strategy = "final"', "", ["touch one two", *["submit"] * 3], 0),
        ("", "min_reward = 1", ["touch two three", "submit"], 0),
        ("", "min_reward = {reward = 1}", ["touch one two", *["submit"] * 3], 2 / 3),
        # Running out of actions after an easy step must not pay more than going on does.
        ("", "", ["touch one", "submit", "true", "true", "true"], 1 / 3),
    ],
)
def test_rewards_combine_as_the_task_says(tmp_path, make, top, first, actions, reward):
    env = make(tasks=write_steps(tmp_path, top, (first, "", "")), max_steps=5)
    assert last_step(env, *actions)[0] == pytest.approx(reward)


@pytest.mark.slow
def test_breaking_a_later_step_does_not_keep_the_earlier_ones_reward(tmp_path, make):
    files = {
        "steps/two/workdir/setup.sh": "test ! -e no-setup",
        "steps/two/tests/check": "test -e no-grade && exit",
    }
    env = make(tasks=write_steps(tmp_path, **files))
    reward, info = last_step(env, "touch one no-setup", "submit")
    assert reward == 0 and "setup.sh exited with 1" in info["error"]
    reward, info = last_step(env, "touch one no-grade", "submit", "submit")
    assert reward == 0 and "reward" in info["error"]


@pytest.mark.slow
def test_a_step_has_its_own_user_time_and_grader(tmp_path, make):
    separate = 'artifacts = ["/app/three"]\nverifier = {environment_mode = "separate"}'
    tables = 'agent = {user = "nobody", timeout_sec = 3}', "", separate
    env = make(tasks=write_steps(tmp_path, "", tables))
    env.reset()
    assert env.step("id -un")[0] == "nobody\n"
    assert env.step("sleep 999")[:3] == ("Make two.", 0, False)
    assert env.step("id -un; touch two three")[0] == "root\n"
    assert [env.step("submit")[1] for _ in range(2)] == [0, pytest.approx(2 / 3)]


@pytest.mark.slow
def test_a_reward_function_judges_the_end_alone(make):
    files = {"steps/b/instruction.md": "Second."}
    task = Task("made", "First.", config={"steps": [{"name": "a"}, {"name": "b"}]}, files=files)
    seen = []
    env = make(tasks=task, reward_fn=lambda box, _: seen.append(box.run("ls").output) or 0.5)
    assert last_step(env, "touch a", "submit", "touch b", "submit")[0] == 0.5
    assert seen == ["a\nb\n"]


@pytest.mark.exhaustive
def test_the_commands_build_and_check_every_step(tmp_path):
    task = write_steps(tmp_path)
    write_files(tmp_path / "broken", {"task.toml": "", "instruction.md": "Fail."})
    write_files(tmp_path / "broken", {"environment/setup.sh": "echo why; exit 3"})
    built = command("tasks", "build", tmp_path)
    assert built.returncode == 1 and built.stdout.endswith("1 built, 1 failed\n")
    assert "FAIL broken" in built.stdout and "why" in built.stdout and "ok   task" in built.stdout
    assert command("tasks", "check", task, "--no-audit").returncode == 0
    write_files(task, {"steps/two/solution/solve.sh": "true"})
    assert "solution scored 0.666667, not 1" in command("tasks", "check", task).stdout


def test_several_steps_need_a_way_to_submit(tmp_path, make):
    with pytest.raises(InvalidTask, match="takes the setting submit_action"):
        make(tasks=write_steps(tmp_path), submit_action=None)
