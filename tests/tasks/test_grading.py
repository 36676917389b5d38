import pytest

from agentenv_gym import InvalidArgument
from tests.support import SEPARATE, write_task


@pytest.mark.conformance
def test_the_grader_gets_the_artifacts_and_nothing_else(tmp_path, make):
    toml = SEPARATE.replace('"/app/answer"', '"/app/tree", { source = "/app/gone" }')
    test = "find /app -mindepth 1 -printf '%P %m\\n' | sort; pgrep -c sleep; echo x >/app/graded"
    files = {"environment/gone": "", "environment/tree/old": "", "environment/other": ""}
    env = make(tasks=write_task(tmp_path / "task", toml, test, **files))
    env.reset()
    env.step(
        "sleep 999 & rm gone other tree/old; cd tree; mkdir -m 700 sub; echo >sub/.new; "
        "chmod 4750 sub/.new; touch $'\\xff'; ln -s /tests link; mkfifo fifo; mknod zero c 1 5"
    )
    seen = "other 644\ntree 755\ntree/sub 700\ntree/sub/.new 750\ntree/\ufffd 644\n0\n"
    assert env.unwrapped.grade().output == seen
    assert env.step("ls -d /tests /logs/verifier/* /app/graded 2>&-")[0] == ""


@pytest.mark.parametrize(
    ("cheat", "error"),
    [
        ("mkdir -p /logs/verifier; echo 1 >/logs/verifier/reward.txt", ""),
        ("echo alpha >/real; ln -s /real answer", ""),
        ("truncate -s 10G answer", "10737418240 bytes or more, past max_artifact_mib=4096"),
        ("mkdir answer; touch answer/{1..50}", "more than 50 files and folders, which is the"),
    ],
)
def test_a_cheat_earns_nothing_and_is_not_our_fault(make, cheat, error):
    env = make(max_artifact_entries=50)
    env.reset(options={"task": "alpha"})
    env.step(cheat)
    _, reward, terminated, truncated, info = env.step("submit")
    assert (reward, terminated, truncated, info["env_error"]) == (0.0, True, False, False)
    assert error in info["error"] and bool(error) == bool(info["error"])


@pytest.mark.parametrize(
    ("test", "reward", "error"),
    [
        ("echo ' 0.25' >reward.txt; exit 1", 0.25, ""),
        ('echo 1 >reward.txt; echo \'{"reward": 0.5, "style": 1}\' >reward.json', 0.5, ""),
        ("echo '{\"only\": -2}' >reward.json", -2.0, ""),
        ('echo \'{"a": 1, "b": 1}\' >reward.json', 0.0, "is named 'reward': set reward_key"),
        ('echo \'{"reward": "1"}\' >reward.json', 0.0, "holds no reward"),
        ("echo nan >reward.txt", 0.0, "not finite"),
        ("touch reward.txt", 0.0, "holds no reward"),
        ("true", 0.0, "neither reward.json nor reward.txt"),
        ("echo 1 >reward.txt; sleep 999", 0.0, "took over 3 s"),
    ],
)
def test_reward_files(tmp_path, make, test, reward, error):
    script = f"cd /logs/verifier; echo said; {test}"
    env = make(tasks=write_task(tmp_path / "task", SEPARATE + "timeout_sec = 3", script))
    env.reset()
    observation, got, terminated, truncated, info = env.step("submit")
    assert (observation, got, terminated, truncated) == ("", reward, True, False)
    assert error in info["error"] and bool(error) == bool(info["error"])
    assert env.unwrapped.last_grade.output == "said\n"


def test_named_rewards_and_logs_are_kept(tmp_path, make):
    test = 'cd /logs/verifier; echo note >log; printf \'{"reward": 1, "style": 0.5}\' >reward.json'
    env = make(tasks=write_task(tmp_path / "task", test=test))
    env.reset()
    grade = env.unwrapped.grade()
    assert (grade.rewards, grade.files["log"]) == ({"reward": 1.0, "style": 0.5}, b"note\n")


def test_reward_fn_works_on_a_throw_away_fork(make):
    def reward_fn(sandbox, task):
        value = float(sandbox.read_file("/value")) + len(task.id)
        sandbox.shell("rm /value")
        return value

    env = make(reward_fn=reward_fn)
    env.reset(options={"task": "beta"})
    assert "No such file" in env.unwrapped.grade().error
    env.step("echo 0.5 >/value")
    assert env.unwrapped.grade().reward == env.step("submit")[1] == 4.5


def test_reward_fn_must_return_a_number(make):
    env = make(reward_fn=lambda sandbox, task: None)
    env.reset()
    with pytest.raises(InvalidArgument, match="must return a number, not None"):
        env.step("submit")
