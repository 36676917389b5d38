"""`harbor run` itself, with our environment."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
from harbor.agents.nop import NopAgent

from agentenv_gym import Sandbox
from agentenv_gym.cluster.ray_internals import raylet_pid
from tests import oci
from tests.ray_cluster import two_nodes
from tests.support import ROOT, pays_if, vmm_pid, with_libraries, write_task

ENVIRONMENT = "agentenv_gym.integrations.harbor:AgentEnvEnvironment"
OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'
SEPARATE = 'artifacts = ["/app/answer"]\n[verifier]\nenvironment_mode = "separate"\n'
SOLVE = "solution/solve.sh"


def task(folder, toml=OFFLINE, test=None, **more):
    files = {SOLVE: f"echo {folder.name} >/app/answer", "environment/note": "note"}
    return write_task(folder, toml, test, **files | more)


def harbor_run(tasks, jobs, *options):
    """Run a job, and return each task's result."""
    harbor = Path(sys.executable).with_name("harbor")
    command = [harbor, "run", "-qy", "-p", tasks, "-o", jobs, "--env", ENVIRONMENT, *options]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "OPENAI_API_KEY": "unused"}
    ran = subprocess.run(command, env=variables, capture_output=True, text=True)
    results = {path.parent: json.loads(path.read_text()) for path in jobs.glob("*/*/result.json")}
    assert results, ran.stdout + ran.stderr
    return {each["task_name"]: each | {"folder": folder} for folder, each in results.items()}


def outcome(result):
    """Return a trial's reward, and the kind of its error."""
    rewards = (result["verifier_result"] or {}).get("rewards", {})
    return rewards.get("reward"), (result["exception_info"] or {}).get("exception_type")


def outcomes(results):
    return {name: outcome(result) for name, result in results.items()}


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_the_oracle_gets_1_and_nop_gets_0_on_built_in_tasks(agent, reward, tmp_path):
    names = "lock-down-keys", "recover-branch"
    chosen = [word for name in names for word in ("-i", name)]
    results = harbor_run(ROOT / "envs/shell-basics", tmp_path, "-a", agent, *chosen)
    assert outcomes(results) == dict.fromkeys(names, (reward, None))


def test_a_task_gets_its_image_users_and_variables_or_is_refused_by_name(tmp_path, monkeypatch):
    tasks = tmp_path / "tasks"
    root = oci.entry("etc/passwd", b"root:x:0:0::/:/bin/sh")
    base = oci.layout(tmp_path / "base", oci.busybox(), oci.layer(oci.folder("etc"), root))
    monkeypatch.setenv("AGENTENV_IMAGE_MAP", json.dumps({"base": base}))
    task(
        tasks / "built",
        f'[agent]\nuser = "1000"\n{OFFLINE}workdir = "/tmp"\nenv = {{ COLOUR = "${{NONE:-red}}" }}',
        "#!/bin/sh\n" + pays_if('[ "$(cat answer) $(id -u) $(/run.sh)" = "1000 red 0 ran" ]'),
        **{
            "environment/Dockerfile": "FROM base\nCOPY run.sh /",
            "environment/run.sh": "echo ran",
            SOLVE: "#!/bin/sh\necho $(id -u) $COLOUR >answer",
        },
    )
    (tasks / "built/environment/run.sh").chmod(0o755)
    task(
        tasks / "bundled",
        SEPARATE + OFFLINE,
        "#!/bin/sh\n" + pays_if("grep bundled /app/answer && [ ! -e /app/note ]"),
        **{"tests/Dockerfile": "FROM base\nCOPY test.sh /tests/"},
    )
    compose = "environment/docker-compose.yaml"
    task(tasks / "compose", **{compose: "services: {main: {pid: host}}"})
    served = "services: {web: {image: base, command: httpd -f -h /etc}}"
    fetch = "curl -f web/hostname && echo served >/app/answer"
    task(tasks / "served", **{compose: served, SOLVE: fetch})
    task(tasks / "setup", **{"environment/setup.sh": "echo broken; exit 3"})
    results = harbor_run(tasks, tmp_path / "jobs", "-a", "oracle")
    assert outcomes(results) == {
        "built": (1, None),
        "bundled": (1, None),
        "compose": (None, "SandboxBuildFailedError"),
        "served": (1, None),
        "setup": (None, "SandboxBuildFailedError"),
    }
    said = results["compose"]["exception_info"]["exception_message"]
    assert f"{tasks}/compose/environment/docker-compose.yaml: these keys are not supported" in said


def test_a_second_trial_restores_the_template_and_a_kept_one_can_be_entered(tmp_path):
    folder = task(tmp_path / "kept", **{"environment/setup.sh": "date +%N >/built"})
    harbor_run(folder, tmp_path / "jobs", "-a", "oracle", "-k", "2", "--no-delete")
    seen = []
    for listed in tmp_path.glob("jobs/*/*/snapshots.txt"):
        with Sandbox.restore(listed.read_text().split()[0]) as box:
            seen.append(box.run("cat /app/answer /built").output)
    assert len(seen) == 2 and seen[0] == seen[1] and seen[0].startswith("kept\n")


def test_an_agent_that_overruns_is_stopped_and_its_work_so_far_is_graded(tmp_path):
    folder = task(
        tmp_path / "slow",
        f"[agent]\ntimeout_sec = 10\n{OFFLINE}",
        pays_if("[ -e /begun ] && ! pgrep -xf 'sleep 900'"),
    )
    (result,) = harbor_run(folder, tmp_path / "jobs", "-a", f"{MODULE}:Sleeper").values()
    assert outcome(result) == (1, "AgentTimeoutError")


@pytest.mark.parametrize("agent", ["MeetsTheLoss", "MissesTheLoss"])
def test_a_killed_vmm_gives_no_reward_and_an_error_that_harbor_retries(agent, tmp_path):
    folder = task(tmp_path / "lost", SEPARATE + OFFLINE)
    (result,) = harbor_run(folder, tmp_path / "jobs", "-a", f"{MODULE}:{agent}").values()
    assert outcome(result) == (None, "RuntimeRequestError")
    assert result["exception_info"]["policy"]["should_retry"] and not result["reward_valid"]


def test_a_trial_runs_on_another_node_whose_death_gives_no_reward(s3_server, tmp_path, monkeypatch):
    folder, remotely = task(tmp_path / "far", SEPARATE + OFFLINE), ("--ek", "placement=cluster")
    with two_nodes(driver_has_vmm=False) as nodes:
        assert outcomes(harbor_run(folder, tmp_path / "a", *remotely)) == {"far": (1, None)}
        monkeypatch.setenv("RAYLET", str(raylet_pid(nodes.nodes[1])))
        results = harbor_run(folder, tmp_path / "b", *remotely, "-a", f"{MODULE}:KillsItsNode")
    assert outcomes(results) == {"far": (None, "RuntimeRequestError")}


def test_terminus_drives_tmux_for_a_scripted_model(tmp_path):
    folder = task(tmp_path / "typed", **{"environment/setup.sh": INSTALL_TMUX})
    (folder / "environment/tmux").mkdir()
    for path in with_libraries("tmux"):
        shutil.copy(path, folder / "environment/tmux")
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as server:
        threading.Thread(target=server.serve_forever).start()
        address = f"api_base=http://127.0.0.1:{server.server_port}/v1"
        options = [
            "-m",
            "openai/scripted",
            "--ak",
            address,
            "--ak",
            "record_terminal_session=false",
        ]
        try:
            results = harbor_run(folder, tmp_path / "jobs", "-a", "terminus-2", *options)
        finally:
            server.shutdown()
    assert outcomes(results) == {"typed": (1, None)}


MODULE = "tests.agents.test_harbor"
INSTALL_TMUX = """
echo 'exec /app/tmux/ld-linux-x86-64.so.2 --library-path /app/tmux /app/tmux/tmux "$@"' >/bin/tmux
chmod +x /bin/tmux
"""


class ScriptedModel(BaseHTTPRequestHandler):
    """Types a question, waits to see the prompt for it, answers, and waits to see the result."""

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        screens = str([each["content"] for each in messages if each["role"] == "user"])
        keys = ""
        if len(messages) == 1:
            keys = "read -p $((6 * 7))? word; echo $word >answer; echo $((7 * 8))!\n"
        elif "42?" in screens and "42?typed" not in screens:
            keys = "typed\n"
        commands = [{"keystrokes": keys, "duration": 1}]
        reply = {
            "analysis": "",
            "plan": "",
            "commands": commands,
            "task_complete": "56!" in screens,
        }
        message = {"role": "assistant", "content": json.dumps(reply)}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        self.wfile.write(json.dumps({"model": "scripted", "choices": [choice]}).encode())


class Sleeper(NopAgent):
    async def run(self, instruction, environment, context):
        await environment.exec("touch /begun; sleep 900; rm /begun")


class MissesTheLoss(NopAgent):
    """Solves its task, and then its VMM is killed. Only fetching the artifacts finds that out."""

    async def run(self, instruction, environment, context):
        await environment.exec("echo lost >/app/answer")
        psutil.Process(vmm_pid(environment._sandbox)).kill()


class KillsItsNode(NopAgent):
    """Solves its task, and waits for the end of the node that it has killed."""

    async def run(self, instruction, environment, context):
        await environment.exec("echo far >/app/answer")
        psutil.Process(int(os.environ["RAYLET"])).kill()
        await environment.exec("sleep 300")


class MeetsTheLoss(MissesTheLoss):
    async def run(self, instruction, environment, context):
        await super().run(instruction, environment, context)
        await environment.exec("true")
