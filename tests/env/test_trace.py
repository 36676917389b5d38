import copy
import time

import pytest

from agentenv_gym import InvalidArgument, RecordTrace
from agentenv_gym.env.trace import read_episodes

RESET = '{"format": 1, "id": "a", "after": null, "task": "t", "seconds": 0.1}'
STEP = (
    '{"format": 1, "id": "b", "after": "a", "task": "t", "think_seconds": 2.5, "action": "ls", '
    '"seconds": 0.2, "observation": "x", "reward": 1.0}'
)


def test_a_trace_holds_think_times_and_each_branch_of_a_fork(make, closing, tmp_path):
    env = RecordTrace(make(), tmp_path / "new/trace.jsonl")
    env.reset(options={"task": "beta"})
    time.sleep(0.5)
    env.step("echo beta >answer")
    closing(copy.deepcopy(env)).step("submit")
    env.step("echo '\u2028\ud800'")
    episodes = sorted(read_episodes(tmp_path / "new/trace.jsonl"), key=lambda x: x[-1].reward)
    assert [[event.action for event in each[1:]] for each in episodes] == [
        ["echo beta >answer", "echo '\u2028?'"],
        ["echo beta >answer", "submit"],
    ]
    assert episodes[1][1].think_seconds >= 0.5 and episodes[1][2].reward == 1.0


def test_a_trace_of_format_1(tmp_path):
    (tmp_path / "trace").write_bytes(f"\ufeff{RESET}\r\n\r\n{STEP}".encode())
    ((start, step),) = read_episodes(tmp_path / "trace")
    assert (start.task, step.think_seconds, step.action, step.reward) == ("t", 2.5, "ls", 1.0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RESET, "holds no steps"),
        (STEP, "line 1: it does not follow an earlier line"),
        (f"{RESET}\n{STEP[:-9]}", "line 2: Invalid JSON"),
        (f"{RESET}\n{STEP.replace('2.5', '-1')}", "line 2: think_seconds"),
        (RESET.replace('"format": 1', '"format": 2'), "has format 2. Upgrade"),
    ],
)
def test_a_broken_trace_is_named(tmp_path, text, message):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(InvalidArgument, match=message):
        read_episodes(tmp_path / "trace")
