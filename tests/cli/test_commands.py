import json
import os
import subprocess
import sys
from pathlib import Path

from agentenv_gym import Sandbox


def run(*arguments, typed="", **variables):
    command = [Path(sys.executable).with_name("agentenv-gym"), *arguments]
    options = {"env": os.environ | variables, "cwd": "/", "capture_output": True, "text": True}
    return subprocess.run(command, input=typed, **options)


def test_demo_shows_branches_with_different_rewards(offline):
    report = json.loads(run("demo", "--json").stdout)
    assert [row["reward"] for row in report["episodes"]] == [1.0] * 4
    assert [row["reward"] for row in report["branches"]] == [1.0, 0.5, 0.0, 0.0]
    assert len(report["seconds"]) == 4


def test_setup_says_when_it_is_ready():
    assert run("setup").stdout.startswith(
        f"Ready: the back end is {os.environ['AGENTENV_BACKEND']}"
    )


def test_doctor_passes_here():
    result = run("doctor")
    assert result.returncode == 0, result.stdout
    assert "ok   build tools" in result.stdout


def test_doctor_gives_the_command_that_mends():
    result = run("doctor", "--json", PATH="/nowhere", AGENTENV_BACKEND="qemu")
    findings = {each["name"]: each for each in json.loads(result.stdout)["findings"]}
    assert (result.returncode, findings["QEMU"]["status"]) == (1, "fail")
    assert findings["QEMU"]["fix"].endswith("apt-get install qemu-system-x86")
    assert "mmdebstrap squashfs-tools" in findings["build tools"]["fix"]


def test_shell_plays_a_task(tasks):
    typed = "echo hi; false\ncat >answer <<END\\\nbeta\\\nEND\nsubmit\n"
    printed = run("shell", "beta", "--tasks", tasks, typed=typed).stdout
    assert printed.startswith("Write beta to /app/answer.")
    assert "$ hi\n[exit code 1]\n" in printed
    assert printed.endswith("[reward 1]\n")


def test_an_error_is_one_line_without_a_traceback():
    result = run("shell", "count-error")
    assert result.returncode == 1
    assert result.stderr.startswith(
        "error: unknown task 'count-error'. Did you mean 'count-errors'"
    )
    assert result.stderr.count("\n") == 1


def test_snapshots_are_listed_removed_and_collected(roomy, monkeypatch):
    monkeypatch.setenv("AGENTENV_STORE", str(roomy))
    with Sandbox() as box:
        kept, passing = box.snapshot({"run": "cli", "n": "1"}), box.snapshot({"run": "cli"})
    kept.persist()
    rows = json.loads(run("snapshots", "list", "--label", "run=cli", "--json").stdout)
    assert [(x["id"], x["persisted"]) for x in rows] == [(kept.id, True), (passing.id, False)]
    assert "run=cli n=1" in run("snapshots", "list").stdout
    assert "either snapshot ids or --label" in run("snapshots", "rm").stderr
    assert "no snapshot 'x'" in run("snapshots", "rm", kept.id, "x").stderr
    damaged = roomy / "snapshots" / f"snap-{'0' * 24}"
    damaged.write_text("{")
    assert f"{damaged.name} is damaged" in run("snapshots", "gc").stderr
    assert run("snapshots", "rm", damaged.name).returncode == 0
    assert json.loads(run("snapshots", "gc", "--json").stdout)["store_bytes"] == 0
    assert run("snapshots", "rm", "--label", "run=cli").stdout.split() == [kept.id, passing.id]
    assert json.loads(run("snapshots", "gc", "--json").stdout)["store_bytes"] > 50 << 20
    assert [path for path in roomy.rglob("*") if path.is_file()] == []
