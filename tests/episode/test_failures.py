"""Our failure is never the policy's reward, and the policy's failure is never ours."""

import itertools
import os
import resource
import signal
import socket
import subprocess
import threading
import time
import tracemalloc
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from agentenv_gym import GuestError, HostError, Sandbox
from agentenv_gym.env.shell_env import runner_of
from agentenv_gym.guest import framing
from agentenv_gym.guest import protocol as wire
from agentenv_gym.host import event_loop
from agentenv_gym.sandbox.vm.client import channel
from agentenv_gym.storage.formats import lsmt
from tests.support import is_running, machine_of, output, task_set_of, vmm_pid

pytestmark = pytest.mark.conformance


@pytest.fixture
def env(make):
    """An episode that has earned its reward. Whatever happens to it, the next one must work."""
    env = make(step_timeout=5, pause_after=None).unwrapped
    env.reset(options={"task": "alpha"})
    env.step("echo alpha >answer")
    yield env
    env.reset(options={"task": "alpha"})
    assert env.step("echo again")[0] == "again\n"


def send_raw(env, data):
    event_loop.call_soon(lambda: machine_of(env.sandbox).channel._write(data))


def replace_the_guest(env, connection):
    """Have the VM's channel talk to a socket of the test's. Its next call has the id 1."""

    async def replace(link):
        link._disconnect()
        link._ids = itertools.count(1)
        link._connection = channel._Connection(link._receive, link._lose)
        await link._connection.open(connection.dup())

    event_loop.run(replace(machine_of(env.sandbox).channel))


def assert_ours(step, evidence):
    assert (*step[1:4], step[4]["env_error"]) == (0.0, False, True, True)
    assert evidence in step[4]["error"]


def assert_the_policys(step, symptom):
    assert (*step[1:4], step[4]["env_error"]) == (0.0, True, False, False)
    assert symptom in step[4]["error"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda x: x.name)
@pytest.mark.parametrize("action", ["sleep 999", "submit"])
def test_a_killed_vmm_is_ours(env, number, action):
    kill = threading.Timer(1, os.kill, [vmm_pid(env.sandbox), number])
    kill.start()
    if action == "submit":
        kill.join()
        machine_of(env.sandbox).vmm._process.wait()
    assert_ours(env.step(action), "signal")


@pytest.mark.slow
def test_a_stopped_vmm_is_ours(env, monkeypatch):
    pid = vmm_pid(env.sandbox)
    os.kill(pid, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(channel, "SILENCE_SECONDS", 1)
        assert_ours(env.step("ls"), "stopped by a signal")
    assert not is_running(pid)


def test_a_killed_graders_vm_is_ours(env, monkeypatch):
    runner_of(env.unwrapped)._standby.close()
    start = task_set_of(env).templates.start_grader

    def start_and_kill(task):
        grader = start(task)
        os.kill(vmm_pid(grader), signal.SIGKILL)
        return grader

    with monkeypatch.context() as patch:
        patch.setattr(task_set_of(env).templates, "start_grader", start_and_kill)
        assert_ours(env.step("submit"), "signal 9")


def test_running_out_of_descriptors_is_ours(env):
    env.sandbox.pause()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        step = env.step("ls")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_ours(step, "Too many open files")


def test_a_graders_vm_that_does_not_wake_is_ours(env, monkeypatch):
    async def garbage(self, connection, seconds):
        connection.close()
        raise framing.ProtocolError("garbage")

    with monkeypatch.context() as patch:
        patch.setattr(channel.Channel, "resume", garbage)
        assert_ours(env.step("submit"), "did not wake")


@pytest.mark.parametrize("action", ["ls", "submit"])
def test_a_kernel_panic_is_the_policys(env, action):
    # The agent is process 1, and a frame that it cannot read ends it.
    send_raw(env, b"\xff" * 8)
    assert_the_policys(env.step(action), "the guest crashed")


@pytest.mark.slow
def test_a_guest_that_waits_for_a_cpu_is_not_silent(box, monkeypatch):
    size = int(output(box, "stat -c %s /usr/bin/git"))
    core = {min(os.sched_getaffinity(0))}
    for thread in psutil.Process(vmm_pid(box)).threads():
        os.sched_setaffinity(thread.id, core)
        os.setpriority(os.PRIO_PROCESS, thread.id, 19)
    with suppress(FileNotFoundError):
        Path(f"/proc/{vmm_pid(box)}/autogroup").write_text("19")
    hog = ["taskset", "-c", str(*core), "timeout", "10", "md5sum", "/dev/zero"]
    monkeypatch.setattr(channel, "SILENCE_SECONDS", 6)
    with subprocess.Popen(hog):
        assert len(box.read_file("/usr/bin/git")) == size


@pytest.mark.slow
def test_silence_is_the_policys(env, monkeypatch):
    # The agent waits for the rest of a frame that never comes.
    send_raw(env, b"\0\x10\0\0")
    with monkeypatch.context() as patch:
        patch.setattr(channel, "SILENCE_SECONDS", 1)
        assert_the_policys(env.step("ls"), "the guest did not answer for 1 s")


@pytest.mark.slow
def test_a_call_without_a_time_limit_notices_a_guest_that_hangs(env, monkeypatch):
    send_raw(env, b"\0\x10\0\0")
    with monkeypatch.context() as patch:
        patch.setattr(channel, "SILENCE_SECONDS", 1)
        patch.setattr(channel, "_PING_SECONDS", 1)
        with pytest.raises(GuestError, match="did not answer"):
            env.sandbox.run("true", timeout=None)


@pytest.mark.parametrize(
    "garbage",
    [b"\xff" * 8, b"\0\0\0\1\xc1", framing.encode(1, wire.Done()), framing.encode(7, wire.Done())],
    ids=["oversized", "malformed", "wrong type", "wrong id"],
)
def test_garbage_is_the_policys(env, garbage):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        threading.Thread(target=lambda: theirs.recv(999) and theirs.sendall(garbage)).start()
        replace_the_guest(env, ours)
        assert_the_policys(env.step("ls"), "the guest sent")


@pytest.mark.parametrize(
    ("start", "endless", "message"),
    [
        (
            b"",
            framing.encode(2, wire.Output(b"", b"", 0, 0, False)) * 99,
            "a request that was not made",
        ),
        (b"\0\x7f\0\0", bytes(1 << 16), "the guest sent"),
        (b"\0\x7f\0\0", b"\0", "the guest did not answer for 1 s"),
    ],
    ids=["frames", "bytes", "a trickle"],
)
@pytest.mark.slow
def test_an_endless_stream_is_the_policys_and_takes_bounded_memory(
    env, start, endless, message, monkeypatch
):
    def flood():
        with theirs, suppress(OSError):
            theirs.sendall(start)
            while theirs.sendall(endless) is None:
                time.sleep(0.001)

    ours, theirs = socket.socketpair()
    threading.Thread(target=flood).start()
    replace_the_guest(env, ours)
    tracemalloc.start()
    with ours, monkeypatch.context() as patch:
        patch.setattr(channel, "SILENCE_SECONDS", 1)
        assert_the_policys(env.step("ls"), message)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * framing.MAX_FRAME_BYTES


@pytest.mark.parametrize(
    ("vandalism", "reward"),
    [
        ("rm -rf /* 2>&-", 0.0),
        ("f() { f | f & } 2>&-; f", 1.0),
        ("while :; do kill -9 -1; done 2>&- &", 1.0),
    ],
)
@pytest.mark.slow
def test_vandalism_is_simply_graded(env, vandalism, reward):
    assert env.sandbox.shell(vandalism, timeout=600).timed_out is False
    assert env.step("sleep 2")[2:4] == (False, False)
    _, got, terminated, truncated, info = env.step("submit")
    assert (got, terminated, truncated, info["error"]) == (reward, True, False, "")


def test_a_failed_snapshot_leaves_the_vm_and_its_next_snapshot_right(box, monkeypatch):
    def no_room(*arguments):
        raise OSError(28, "No space left on device")

    box.shell("value=kept")
    with monkeypatch.context() as patch:
        patch.setattr(lsmt, "write", no_room)
        for call in box.snapshot, box.suspend:
            with pytest.raises(HostError, match=r"cannot take a snapshot: .*No space"):
                call()
    with Sandbox.restore(box.snapshot()) as restored:
        assert output(box, "echo $value") == output(restored, "echo $value") == "kept\n"
