import json
import os

import pytest

from agentenv_gym import Sandbox
from tests import oci
from tests.support import command, eventually, needs_root


@pytest.mark.slow
def test_demo_shows_branches_with_different_rewards(offline):
    result = command("demo", "--json", ray_warns=True)
    report = json.loads(result.stdout)
    assert "Ray has a warning." in result.stderr
    assert "pid=" not in result.stderr and "(raylet" not in result.stderr
    assert [row["reward"] for row in report["episodes"]] == [1.0] * 4
    assert [row["reward"] for row in report["branches"]] == [1.0, 0.5, 0.0, 0.0]
    assert len(report["seconds"]) == 4


def test_setup_says_when_it_is_ready():
    assert command("setup").stdout.startswith(
        f"Ready: the back end is {os.environ['AGENTENV_BACKEND']}"
    )


def test_doctor_passes_here():
    result = command("doctor")
    assert result.returncode == 0, result.stdout
    assert "ok   build tools" in result.stdout


def test_doctor_gives_the_command_that_mends():
    result = command("doctor", "--json", PATH="/nowhere", AGENTENV_BACKEND="qemu")
    findings = {each["name"]: each for each in json.loads(result.stdout)["findings"]}
    assert (result.returncode, findings["QEMU"]["status"]) == (1, "fail")
    assert findings["QEMU"]["fix"].endswith("apt-get install qemu-system-x86")
    assert "mmdebstrap mount squashfs-tools" in findings["build tools"]["fix"]


def test_shell_plays_a_task(tasks):
    typed = "echo hi; false\ncat >answer <<END\\\nbeta\\\nEND\nsubmit\n"
    printed = command("shell", "beta", "--tasks", tasks, typed=typed).stdout
    assert printed.startswith("Write beta to /app/answer.")
    assert "$ hi\n[exit code 1]\n" in printed
    assert printed.endswith("[reward 1]\n")


def test_an_error_is_one_line_without_a_traceback():
    result = command("shell", "count-error")
    assert result.returncode == 1
    assert result.stderr.startswith(
        "error: unknown task 'count-error'. Did you mean 'count-errors'"
    )
    assert result.stderr.count("\n") == 1


@pytest.mark.exhaustive
def test_snapshots_are_listed_removed_and_collected(roomy, monkeypatch):
    monkeypatch.setenv("AGENTENV_STORE", str(roomy))
    with Sandbox() as box:
        kept, passing = box.snapshot({"run": "cli", "n": "1"}), box.snapshot({"run": "cli"})
    kept.persist()
    rows = json.loads(command("snapshots", "list", "--label", "run=cli", "--json").stdout)
    assert [(x["id"], x["persisted"]) for x in rows] == [(kept.id, True), (passing.id, False)]
    assert "run=cli n=1" in command("snapshots", "list").stdout
    assert "either snapshot ids or --label" in command("snapshots", "rm").stderr
    assert "no snapshot 'x'" in command("snapshots", "rm", kept.id, "x").stderr
    damaged = roomy / "snapshots" / f"snap-{'0' * 24}"
    damaged.write_text("{")
    assert f"{damaged.name} is damaged" in command("snapshots", "gc").stderr
    assert command("snapshots", "rm", damaged.name).returncode == 0
    assert json.loads(command("snapshots", "gc", "--json").stdout)["store_bytes"] == 0
    assert command("snapshots", "rm", "--label", "run=cli").stdout.split() == [kept.id, passing.id]
    assert 0 < json.loads(command("snapshots", "gc", "--json").stdout)["store_bytes"] < 9 << 20
    freed = json.loads(command("snapshots", "gc", "--templates", "--json").stdout)
    assert freed["store_bytes"] > 50 << 20
    assert [path for path in roomy.rglob("*") if path.is_file()] == []


@pytest.mark.exhaustive
def test_a_new_task_is_listed_and_passes_its_check(tmp_path):
    folder = str(tmp_path / "mine")
    assert command("tasks", "new", folder).returncode == 0
    assert "exists already" in command("tasks", "new", folder).stderr
    (row,) = json.loads(command("tasks", "list", "--json", folder).stdout)
    assert (row["id"], row["grading"], row["image"]) == ("mine", "separate", "default")
    assert command("tasks", "check", folder).stdout == "ok   mine\n1 ok, 0 failed\n"


@pytest.mark.slow
def test_import_writes_humaneval(tmp_path):
    assert command("tasks", "import", "humaneval", tmp_path).stdout.startswith("Wrote 164 tasks")
    assert "Did you mean 'humaneval'" in command("tasks", "import", "human-eval").stderr


@needs_root
@pytest.mark.slow
def test_images_are_pulled_built_listed_and_removed(tmp_path):
    own = {"AGENTENV_STORE": str(tmp_path / "store"), "AGENTENV_BUILDER": "host"}
    image = oci.layout(tmp_path / "layout", oci.busybox())
    (tmp_path / "context").mkdir()
    (tmp_path / "context/Dockerfile").write_text("FROM scratch\nCOPY Dockerfile /\n")
    assert "Pulling oci:" in command("images", "pull", image, **own).stderr
    built = command("images", "build", tmp_path / "context", **own).stdout.split()[0]
    rows = json.loads(command("images", "list", "--json", **own).stdout)
    assert [row["names"] for row in rows] == [[image], [str(tmp_path / "context")]]
    assert "the store has no image 'other'" in command("images", "rm", image, "other", **own).stderr
    assert len(command("images", "rm", image, built, **own).stdout.split()) == 2
    assert command("images", "list", **own).stdout == "There are no images.\n"
    assert json.loads(command("snapshots", "gc", "--json", **own).stdout)["store_bytes"] > 1 << 19


@pytest.mark.slow
def test_top_sees_the_vms_of_another_process(roomy):
    own = {"AGENTENV_CACHE_DIR": str(roomy / "cache")}
    with Sandbox(cache_dir=roomy / "cache") as box, box.fork(1)[0] as child:
        box.pause()
        child.suspend()
        counts = {"running": 0, "paused": 1, "suspended": 1}
        assert eventually(
            lambda: json.loads(command("top", "--json", **own).stdout)["vms"] == counts
        )
        page = command("top", "--once", "--every=0.1", **own).stdout
    assert "VMs: 0 running, 1 paused, 1 suspended" in page and "1,024" in page


@pytest.mark.parametrize(("think", "is_busy"), [(6, False), (0, True)])
@pytest.mark.slow
def test_cost_replays_a_trace(tmp_path, think, is_busy):
    events = [
        {"id": "a", "task": "count-errors", "seconds": 0},
        {"id": "b", "after": "a", "task": "", "seconds": 0, "think_seconds": think, "action": "ls"},
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, events)))
    replay = "cost", tmp_path / "trace", "--cpu-price=2", "--memory-price=4", "--copies=2"
    if is_busy:
        text = command(*replay).stdout
        assert "too little idle time" in text and "by request  █" in text
        return
    report = json.loads(command(*replay, "--envs=10", "--hours=5", "--json").stdout)
    used = report["per_env"]
    assert report["cost"]["by_request"] == pytest.approx(10 * 5 * (2 + 4 * 0.5))
    assert report["cost"]["by_use"] == pytest.approx(
        50 * (2 * used["used_cpus"] + 4 * used["used_gib"])
    )
    assert min(report["ratios"].values()) > 1 and not report["too_little_idle_time"]
