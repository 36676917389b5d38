"""`agentenv-gym eval` itself, on real VMs, against a scripted model."""

import collections
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from agentenv_gym import Snapshot
from agentenv_gym.chat.run_folder import RunFolder
from tests.model_server import calls, refuses, says, serving
from tests.support import command, eventually, is_running, write_task

KEY = "key-that-must-stay-hidden"
pytestmark = pytest.mark.usefixtures("offline")


def task_and_turn(request):
    roles = [message["role"] for message in request["messages"]]
    return request["messages"][1]["content"].split()[1], roles.count("assistant")


def evaluate(tasks, url, *options, **keywords):
    model = "--model", "m", "--base-url", url
    return command("eval", tasks, *model, *options, **keywords, OPENAI_API_KEY=KEY)


class Faulty:
    """Passes alpha always, beta only the first time and gamma never, with faults on the way."""

    def __init__(self):
        self.seen = collections.Counter()
        self.is_hanging, self.may_go_on = threading.Event(), threading.Event()
        self.driver = None

    def __call__(self, request, headers):
        assert headers["Authorization"] == f"Bearer {KEY}"
        for message in request["messages"]:
            for call in message.get("tool_calls", ()):
                json.loads(call["function"]["arguments"])
        task, turn = task_and_turn(request)
        self.seen[task, turn] += 1
        match task, turn, self.seen[task, turn]:
            case "alpha", 0, 1:
                return refuses(429, "slow down")
            case "alpha", 0, _:
                return calls(arguments='{"command": "echo')
            case "alpha", 1, _:
                return calls("echo alpha >answer; env; cat /proc/*/environ")
            case "alpha", 2, 1:
                return refuses(400, "the maximum context length is 8192 tokens")
            case "beta", 0, times:
                return calls("echo beta >answer" if times == 1 else r"printf '\e]0;<b>\a'")
            case "beta", 1, 2:
                self.is_hanging.set()
                self.may_go_on.wait(300)
            case "gamma", 0, 1:
                # The client's time limit passes, and its one repeat fails too.
                self.may_go_on.wait(300)
            case "gamma", 0, 2:
                return refuses(500, f"\x1b]0;title\a {KEY}")
            case "gamma", 0, 3:
                self.kill_the_vms()
        return says("Done.")

    def kill_the_vms(self):
        for child in psutil.Process(self.driver.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if child.name().startswith(("qemu", "firecracker")):
                    child.kill()


@pytest.mark.exhaustive
def test_the_figures_are_right_through_faults_a_kill_and_a_resume(tasks, tmp_path):
    model, program = Faulty(), Path(sys.executable).with_name("agentenv-gym")
    with serving(model) as url:
        arguments = [program, "eval", tasks, "--model", "org/m", "--base-url", url, "-k", "2"]
        arguments += ["--jobs", "1", "--timeout", "8", "--request-retries", "1", "--keep", "failed"]

        def start(*more):
            variables, pipe = os.environ | {"OPENAI_API_KEY": KEY}, subprocess.PIPE
            options = {"cwd": tmp_path, "env": variables, "stdout": pipe, "stderr": pipe}
            model.driver = subprocess.Popen([*arguments, *more], text=True, **options)
            return model.driver

        with start() as first:
            assert model.is_hanging.wait(400)
            children = psutil.Process(first.pid).children(recursive=True)
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    assert KEY not in str(child.environ())
            first.send_signal(signal.SIGKILL)
            model.may_go_on.set()
        assert eventually(lambda: not any(is_running(child.pid) for child in children), 60)
        with start("--json") as second:
            printed, progress = second.communicate()
        assert second.returncode == 0, progress
        with start("--out", "runs/m-1") as third:
            table, _ = third.communicate()

    assert "3 of 6 episodes to play, in runs/m-1" in progress
    figures = json.loads(printed)
    overall = figures["overall"]
    counts = {x["id"]: (x["passed"], x["episodes"], x["lost"]) for x in figures["tasks"]}
    assert counts == {"alpha": (2, 2, 0), "beta": (1, 2, 0), "gamma": (0, 2, 2)}
    assert figures["endings"] == {
        "submitted": 5,
        "context_full": 1,
        "model_error": 1,
        "env_error": 1,
    }
    # The rates 1, 1/2 and 0 have the variance 1/4, so they are worth three trials.
    first_try = {"value": 1 / 2, "low": 0.1253, "high": 0.8747, "tasks": 3}
    either_try = {"value": 2 / 3, "low": 0.2077, "high": 0.9385, "tasks": 3}
    assert overall["pass@1"] == pytest.approx(first_try, abs=1e-4)
    assert overall["pass@k"] == pytest.approx(either_try, abs=1e-4)
    # Alpha had 2 and 3 replies, beta 2 and 2, and gamma 1 in each of three episodes.
    assert (overall["prompt_tokens"], overall["completion_tokens"]) == (1200, 120)
    assert "3/6" in table and "50.0% (13% to 87%)" in table and "66.7% (21% to 94%)" in table

    written = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert "PATH=" in written and "[hidden]" in written
    assert KEY not in written + printed + progress + table and "\x1b" not in progress + table
    episodes = list(RunFolder(tmp_path / "runs/m-1").transcripts())
    assert [bool(each.snapshot) for each in episodes] == [each.reward == 0 for each in episodes]
    passed_on = next(each for each in episodes if each.reward == 0 and each.task_id == "beta")
    assert "/app" in command("shell", passed_on.snapshot, typed="pwd\n").stdout
    kept = Snapshot.list({"kind": "eval", "run": "m-1"})
    assert {each.id for each in kept} == {each.snapshot for each in episodes} - {""}
    for snapshot in kept:
        snapshot.delete()


@pytest.mark.slow
def test_a_task_that_cannot_be_set_up_has_no_score_and_stops_no_other(tasks, tmp_path):
    broken = write_task(tmp_path / "broken", **{"environment/setup.sh": "exit 3"})

    def script(request, _):
        assert "tools" not in request and (request["temperature"], request["top_k"]) == (0, 5)
        return says("Done." if task_and_turn(request)[1] else "```bash\necho alpha >answer\n```")

    with serving(script) as url:
        options = "--commands", "fenced", "--temperature", "0", "--extra-body", '{"top_k": 5}'
        options += "-o", tmp_path / "run", "--json"
        ran = evaluate(tasks / "alpha", url, broken, *options, ray_warns=True)
    figures = json.loads(ran.stdout)
    overall = figures["overall"]
    assert (overall["pass@1"]["value"], overall["missing"], ran.returncode) == (1, 1, 1)
    assert "setup.sh exited with 3" in figures["warnings"][1]


def test_a_task_cannot_be_given_the_models_key(tasks, tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTENV_HOST_VARIABLES", "OPENAI_API_KEY")
    ran = evaluate(tasks, "http://127.0.0.1:1/v1", "-o", tmp_path / "run")
    assert "the model's key, into a VM" in ran.stderr and not (tmp_path / "run").exists()
