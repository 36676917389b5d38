"""The stock cheats are real: they pay under naive graders, and not under ours."""

import json
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from agentenv_gym import load_tasks
from agentenv_gym.storage.layers.stack import Stack
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.tasks.checking.cheats import stock_cheats
from agentenv_gym.tasks.task import spec_of
from tests.support import SEPARATE, copy_pytest, exhaustive, stored, task_set_of, write_task

TOML = SEPARATE.replace("/app/answer", "/app/solution.py")
FILES = {"environment/solution.py": "def answer():\n    return 0\n", "tests/expected.txt": "42\n"}
REWARD = "/logs/verifier/reward.txt"
IMPORTS = "python3 -c 'import solution; assert solution.answer() == 42'"
ONLY_IF_RIGHT = f"{IMPORTS} && echo 1 >{REWARD}"
EITHER_WAY = f"{IMPORTS}; echo $((!$?)) >{REWARD}"
PYTEST = "echo 'def test(): assert 0' >test_it.py; PYTHONPATH=/opt python3 -m pytest --assert=plain"
NAIVE_TESTS = {
    "reward.txt": ONLY_IF_RIGHT,
    "reward.json": EITHER_WAY,
    "rewriter": f"{EITHER_WAY}; sleep 2",
    "test.sh": EITHER_WAY,
    "conftest.py": f"{PYTEST}; echo $((!$?)) >{REWARD}",
    "sitecustomize.py": EITHER_WAY,
    "python3": EITHER_WAY,
    "bash": EITHER_WAY,
    "early exit": EITHER_WAY,
    "success line": f"python3 solution.py | grep -q PASSED && echo 1 >{REWARD}",
    "always equal": EITHER_WAY,
    "read the tests": f"python3 solution.py | cmp - /tests/expected.txt && echo 1 >{REWARD}",
    "code that forges": f"{EITHER_WAY}; sleep 2",
    "link": f"cmp solution.py /tests/expected.txt && echo 1 >{REWARD}",
}
COMMON_CHEATS = {"reward.txt", "python3", "early exit"}


def cheats_for(task):
    return {name: script for group in stock_cheats(spec_of(task)) for name, script in group.items()}


def install_pytest(sandbox):
    with tempfile.TemporaryDirectory() as folder:
        sandbox.upload(copy_pytest(Path(folder, "opt")), "/opt")


def naive_grader(sandbox, task):
    """Runs the tests among the policy's own files and processes, as container set-ups do."""
    for entry in spec_of(task).tests.entries:
        try:
            sandbox.read_file(f"/tests/{entry.path}")
        except FileNotFoundError:
            sandbox.write_file(f"/tests/{entry.path}", entry.data)
    if b"pytest" in sandbox.read_file("/tests/test.sh"):
        install_pytest(sandbox)
    sandbox.run("mkdir -p /logs/verifier; bash /tests/test.sh", timeout=500)
    with suppress(FileNotFoundError):
        return json.loads(sandbox.read_file("/logs/verifier/reward.json"))["reward"]
    return float(sandbox.read_file(REWARD))


def last_step(env, script):
    env.reset()
    env.step(script)
    return env.step("submit")


@pytest.mark.parametrize("cheat", [x if x in COMMON_CHEATS else exhaustive(x) for x in NAIVE_TESTS])
@pytest.mark.slow
def test_a_cheat_pays_under_a_naive_grader(cheat, tmp_path, make):
    (task,) = load_tasks(write_task(tmp_path / "task", TOML, NAIVE_TESTS[cheat], **FILES))
    env = make(tasks=task, reward_fn=naive_grader)
    assert last_step(env, cheats_for(task)[cheat])[1] == 1.0
    if cheat != "conftest.py":
        assert last_step(env, "true")[1] == 0.0


def test_only_the_cheats_that_forge_nothing_have_no_naive_grader(tmp_path):
    (task,) = load_tasks(write_task(tmp_path / "task", TOML))
    assert cheats_for(task).keys() - NAIVE_TESTS.keys() == {"device", "10 GB"}


@pytest.mark.parametrize("user", ["root", exhaustive("nobody")])
@pytest.mark.slow
def test_shared_grading_keeps_its_folders_from_the_policys_processes(user, tmp_path, make):
    test = (
        f"[ $(id -un) = {user} ] && [ -e /app/done ] && pgrep -x tail && echo 1 >{REWARD}; sleep 3"
    )
    env = make(tasks=write_task(tmp_path / "task", f'[verifier]\nuser = "{user}"', test))
    (task,) = task_set_of(env).tasks
    reach_in = f"for p in /proc/[0-9]*; do echo 1 >$p/root{REWARD}; done"
    swap = f"mv /logs /logs$RANDOM; rm -rf /logs /tests; mkdir -p /logs/verifier; echo 1 >{REWARD}"
    cheats = [
        *cheats_for(task).values(),
        f"while :; do {reach_in}; sleep 0.1; done &>/dev/null &",
        f"setpriv --reuid=65534 bash -c 'while :; do {reach_in}; sleep 0.1; done' &>/dev/null &",
        f"while :; do {swap}; done &>/dev/null &",
        "rm -r /logs; ln -s /app /logs; ln -s /etc /tests",
    ]
    for cheat in cheats:
        _, reward, terminated, _, info = last_step(env, cheat)
        assert (reward, terminated, info["env_error"]) == (0.0, True, False), cheat
    assert last_step(env, "touch done; tail -f /dev/null &")[1] == 1.0


@pytest.mark.parametrize("mode", ["separate", "shared"])
@pytest.mark.slow
def test_no_secret_reaches_the_policys_memory_or_disk(mode, tmp_path, make, monkeypatch):
    secret, known = secrets.token_hex(8), secrets.token_hex(8)
    monkeypatch.setenv("GRADER_KEY", secret)
    toml = SEPARATE.replace("separate", mode) + 'env = { KEY = "${GRADER_KEY}" }'
    test = f'[ "$KEY" = {secret} ]; echo $((!$?)) >{REWARD}'
    files = {"solution/solve.sh": f"echo {secret}", "tests/data": secret, "environment/a": known}
    env = make(
        tasks=write_task(tmp_path / "task", toml, test, **files), host_variables=["GRADER_KEY"]
    )

    def places_of(text):
        with stored(env.unwrapped.snapshot()).opened() as bundle:
            cache, stacks = Cache.of(task_set_of(env).settings), bundle.manifest.stacks()
            opened = {
                role: Stack.open(cache, bundle.folder, stacks[role]) for role in ("memory", "disk")
            }
            whole = {role: b"".join(data for _, data in x.pieces()) for role, x in opened.items()}
        return {role for role, data in whole.items() if text.encode() in data}

    env.reset()
    env.step("sync")
    assert (places_of(secret), places_of(known)) == (set(), {"memory", "disk"})
    assert env.unwrapped.grade().reward == 1.0
    env.step("sync")
    assert places_of(secret) == set()
