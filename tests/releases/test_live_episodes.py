"""What the first release stored still opens, and fixes reach the templates in its store."""

import pickle
import subprocess

import pytest

from agentenv_gym import IncompatibleSnapshot, Sandbox
from agentenv_gym.images.system.build import _SYSTEM_PACKAGES
from tests import oci
from tests.support import ROOT, SEPARATE, pays_if, printed_by, write_task

FIRST_RELEASE = "eaec67b"
STORE_EPISODES = """
    import pickle, sys
    release, tasks, saved, *packages = sys.argv[1:]
    sys.path.insert(0, release)
    import agentenv_gym.images.build

    # There is no network here, so its guest is built from the packages that today's one fetched.
    agentenv_gym.images.build._SYSTEM_PACKAGES = tuple(packages)
    assert agentenv_gym.__file__.startswith(release)
    kept = {}
    with agentenv_gym.ShellEnv(tasks) as env:
        for task in agentenv_gym.load_tasks(tasks):
            env.reset(options={"task": task})
            env.step(f"name={task.id}")
            kept[task.id] = task, env.snapshot()
            kept[task.id][1].persist()
    with open(saved, "wb") as file:
        pickle.dump(kept, file)
"""


@pytest.fixture
def release(tmp_path, monkeypatch):
    # The first release would refuse this setting, which it does not know.
    monkeypatch.delenv("AGENTENV_OUTAGE_TIMEOUT")
    export = ["git", "-C", ROOT, "archive", FIRST_RELEASE, "agentenv_gym", "envs"]
    archive = subprocess.run(export, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {FIRST_RELEASE}")
    subprocess.run(["tar", "-x", "--one-top-level=release"], input=archive.stdout, cwd=tmp_path)
    return tmp_path / "release"


def assert_new_calls_are_refused(box, folder):
    for call in (
        lambda: box.run(["true"]),
        lambda: box.run("cat", input="text"),
        lambda: box.run("true", separate=True),
        lambda: box.start("true"),
        lambda: box.attach(1),
        lambda: box.forward(80),
        lambda: box.upload(folder / "saved", "/saved"),
        lambda: box.download("/app", folder / "out"),
    ):
        with pytest.raises(IncompatibleSnapshot, match="earlier release, whose agent speaks 1"):
            call()


@pytest.mark.slow
def test_episodes_of_the_first_release_go_on_and_new_ones_get_the_fixes(release, tmp_path, make):
    entrypoint = ["sh", "-c", 'echo $$ "$@" >/tmp/started; exec "$@"', "start"]
    image = oci.layout(tmp_path / "image", oci.busybox(), Entrypoint=entrypoint, Cmd=["true"])
    on_image = f'[environment]\ndocker_image = "{image}"\nworkdir = "/app"'
    for name, toml in ("shared", on_image), ("separate", SEPARATE + on_image):
        test = pays_if(f"grep {name} /app/answer /tests/link | wc -l | grep 2")
        folder = write_task(tmp_path / "tasks" / name, toml, test, **{"tests/deep/name": name})
        (folder / "tests/link").symlink_to("deep/name")
    printed_by(STORE_EPISODES, release, tmp_path / "tasks", tmp_path / "saved", *_SYSTEM_PACKAGES)

    for task, snapshot in pickle.loads((tmp_path / "saved").read_bytes()).values():
        env = make(tasks=task)
        assert env.reset(options={"snapshot": snapshot})[1]["shell_exited"] is False
        assert env.step("echo $name | tee answer")[0] == f"{task.id}\n"
        assert env.step("submit")[1] == 1.0, env.unwrapped.last_grade
        with Sandbox.restore(snapshot) as box:
            assert box.shell("sleep 99", timeout=1).timed_out
            assert_new_calls_are_refused(box, tmp_path)
            assert box.run("echo $WORD", env={"WORD": "still"}).output == "still\n"
        env.reset()
        assert env.step("cat /tmp/started")[0] == "1 sh -c sleep infinity\n"
