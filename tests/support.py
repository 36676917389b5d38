import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import AsyncMock

import gymnasium as gym
import psutil
import pytest

from agentenv_gym import GuestError, Snapshot
from agentenv_gym.env.shell_env import runner_of
from agentenv_gym.sandbox.snapshot import source_of
from agentenv_gym.sandbox.vm.client import GuestClient
from agentenv_gym.sandbox.vm.client.channel import PROTOCOL_VERSION, Channel
from agentenv_gym.settings import Settings

SHELL = "agentenv_gym:AgentEnv/Shell-v0"
ROOT = Path(__file__).parent.parent
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it acts as several users")
SEPARATE = 'artifacts = ["/app/answer"]\n[verifier]\nenvironment_mode = "separate"\n'


def slow(*values):
    """Leave one case of a parametrised test to the long tier."""
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    """Leave one case of a parametrised test to the exhaustive tier."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def write_task(folder, toml=SEPARATE, test=None, instruction=None, **more):
    """Write a task. `more` maps further paths in its folder to their text."""
    check = f'[ "$(< /app/answer)" = {folder.name} ]; echo $((!$?)) > /logs/verifier/reward.txt'
    files = {
        "task.toml": toml,
        "instruction.md": instruction or f"Write {folder.name} to /app/answer.",
        "tests/test.sh": test or check,
    }
    return write_files(folder, files | more)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def copy_pytest(folder):
    """Copy this host's pytest, and what it imports, for a guest's Python."""
    folder.mkdir(parents=True)
    for name in "pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py":
        path = Path(importlib.util.find_spec(name).origin)
        if path.stem == "__init__":
            compiled = shutil.ignore_patterns("__pycache__")
            shutil.copytree(path.parent, folder / name, ignore=compiled)
        else:
            shutil.copy(path, folder)
    return folder


def pays_if(condition):
    """Return a grader that gives 1 if a shell command succeeds, and else 0."""
    return f"{condition}\necho $((!$?)) >/logs/verifier/reward.txt\n"


def play(env, *steps):
    """Play an episode, and return its grade."""
    env.reset()
    for step in steps:
        seen, _, _, _, info = env.step(step)
        assert info["exit_code"] == 0, seen
    env.step("submit")
    return env.unwrapped.last_grade


def output(sandbox, script):
    result = sandbox.shell(script)
    assert result.exit_code == 0, result
    return result.output


def read_until(process, wanted):
    """Return what a process writes, up to the piece that completes `wanted`."""
    seen = b""
    while wanted not in seen:
        piece = process.read(timeout=300)
        assert piece, seen
        seen += piece
    return seen


def has_process(sandbox, command):
    return sandbox.run(["pgrep", "-xf", command], timeout=None).exit_code == 0


def with_libraries(name):
    """Return the paths of one of this host's programs and of the libraries that it loads."""
    program = shutil.which(name)
    listed = subprocess.check_output(["ldd", program], text=True).split()
    return [program, *(path for path in listed if path.startswith("/"))]


def machine_of(sandbox):
    """Return the current `Machine` of a `Sandbox` or a `ManagedVm`, without waking it."""
    return getattr(sandbox, "_vm", sandbox).lifecycle._machine


def vmm_pid(sandbox):
    return machine_of(sandbox).vmm.pid


def host_told(*replies):
    """Return a machine whose guest gives these replies in turn, and then repeats the last."""
    channel, left = Channel(PROTOCOL_VERSION), list(replies)
    channel.notify = lambda message: None
    channel.send = AsyncMock(side_effect=lambda *_: left.pop(0) if left[1:] else left[0])

    def fail(cause, since):
        raise GuestError(f"the guest sent {cause}")

    return AsyncMock(channel=channel, fail=AsyncMock(side_effect=fail))


def client_told(reply):
    return GuestClient(host_told(reply))


def stored(snapshot):
    return source_of(snapshot).stored


def task_set_of(env):
    return runner_of(env.unwrapped).task_set


def layers(snapshot):
    """Return the size of each layer and file that a snapshot names."""
    with stored(snapshot).opened() as bundle:
        return {path.stem: path.stat().st_size for path in bundle.folder.glob("?" * 64 + "*")}


def flip_a_bit(path, at=0.5):
    with open(path, "r+b") as file:
        offset = int(file.seek(0, os.SEEK_END) * at)
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def held_open(processes):
    paths = set()
    for process in processes:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):
                    paths.add(descriptor.readlink())
    return paths


def own_snapshots(**labels):
    """List this test run's snapshots. Other runs share the cache, but not the store."""
    settings, own = Settings.load(), psutil.Process()
    held = held_open([own, *own.children(recursive=True)])
    folders = [x for x in held if x.parent == settings.cache_dir / "scratch"]
    folders.append(Path(settings.store, "snapshots"))
    return {x for x in Snapshot.list(labels) if any((y / x.id).exists() for y in folders)}


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def python(code, *arguments, **variables):
    """Start a Python program in a process group of its own, as a terminal would."""
    return subprocess.Popen(
        [sys.executable, "-u", "-c", textwrap.dedent(code), *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def printed_by(code, *arguments, **variables):
    with python(code, *arguments, **variables) as process:
        text, _ = process.communicate()
    assert process.returncode == 0, text
    return text.strip()


_WITH_A_RAY_THAT_WARNS = """
import ray
from agentenv_gym.cli import main

def init_and_warn(*arguments, init=ray.init, **keywords):
    init(*arguments, **keywords)
    print("Ray has a warning.")

ray.init = init_and_warn
main()
"""


def command(*arguments, typed="", ray_warns=False, **variables):
    """Run `agentenv-gym` from a folder that is not the project's.

    With `ray_warns`, Ray prints to stdout, as it does when it has more actors than it expects.
    That line must end up in stderr.
    """
    program = [Path(sys.executable).with_name("agentenv-gym")]
    if ray_warns:
        program = [sys.executable, "-c", _WITH_A_RAY_THAT_WARNS]
    options = {"env": os.environ | variables, "cwd": "/", "capture_output": True, "text": True}
    result = subprocess.run([*program, *arguments], input=typed, **options)
    assert not ray_warns or "Ray has a warning." in result.stderr, result.stderr
    return result


def examples(pages, marks=()):
    return [
        pytest.param(code, id=f"{page.stem}-{number}", marks=marks)
        for page in pages
        for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))
    ]


def promised_by(example):
    return re.findall(r"print\(.*\)  # (.*)", example)


class History(gym.Wrapper):
    """A user's wrapper with state, which also shows in its observations."""

    def __init__(self, env):
        super().__init__(env)
        self.actions = []

    def reset(self, **keywords):
        self.actions = []
        return super().reset(**keywords)

    def step(self, action):
        if action == "raise":
            raise ZeroDivisionError("the wrapper broke")
        self.actions.append(action)
        observation, *rest = super().step(action)
        return f"{len(self.actions)}:{observation}", *rest

    def pids(self):
        """Return the ids of this process and of its VMM."""
        return os.getpid(), vmm_pid(self.unwrapped.sandbox)


def failing(times, reply, where=""):
    """Return a `Proxy.intercept` that gives a reply to the first requests that mention `where`.

    Its `seen` has the monotonic time of each such request.
    """

    def intercept(request):
        if not re.search(where, request):
            return None
        intercept.seen.append(time.monotonic())
        return reply if len(intercept.seen) <= times else None

    intercept.seen = []
    return intercept
