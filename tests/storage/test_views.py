import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from agentenv_gym import Sandbox
from agentenv_gym.settings import Settings
from agentenv_gym.storage.helper import WRITES, client, views
from agentenv_gym.storage.local.cache import Cache
from tests.support import eventually, is_running, layers, machine_of, needs_root, output, vmm_pid

pytestmark = pytest.mark.conformance


def helper_pid(cache_dir):
    return int((client.home_of(Cache(cache_dir)) / "pid").read_text())


@pytest.mark.slow
def test_siblings_share_their_parents_memory_and_disk(box, closing):
    output(box, "head -c 40M /dev/urandom >/dev/shm/data; cp /dev/shm/data /file; sync")
    for child in map(closing, box.fork(2)):
        output(child, "cmp /dev/shm/data <(dd if=/file iflag=direct bs=1M status=none)")
    maps = psutil.Process(vmm_pid(child)).memory_maps()
    # In Firecracker's jail the file is /memory, and elsewhere its name has a suffix.
    (memory,) = (each for each in maps if Path(each.path).name.startswith("memory"))
    assert memory.shared_clean > 40 << 20
    assert (machine_of(child)._folder / WRITES).stat().st_blocks * 512 < 1 << 20


@pytest.mark.parametrize("action", ["sleep 999", "cat /usr/bin/git >/file; sync"])
def test_a_killed_helper_is_our_fault_and_the_next_reset_works(make, action):
    env = make()
    env.reset()
    kill = threading.Timer(1, os.kill, [helper_pid(Settings.load().cache_dir), signal.SIGKILL])
    kill.start()
    if action != "sleep 999":
        kill.join()
    _, reward, terminated, truncated, info = env.step(action)
    assert (reward, terminated, truncated, info["env_error"]) == (0.0, False, True, True)
    assert "the file helper failed" in info["error"]
    env.reset()
    assert env.step("echo again")[0] == "again\n"


@needs_root
@pytest.mark.slow
def test_the_helper_outlives_a_lack_of_descriptors_and_leaves_no_mount_if_killed(roomy):
    # An empty cache cannot build the guest without a network, so the store must have it.
    Sandbox().close()
    with Sandbox(cache_dir=roomy, outage_timeout=600) as box, ThreadPoolExecutor(1) as thread:
        pid, home = helper_pid(roomy), client.home_of(Cache(roomy))
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        forking = thread.submit(box.fork, 1)
        assert eventually(lambda: "Too many open files" in (home / "log").read_text(), 300)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        with forking.result()[0] as child:
            assert output(child, "echo served") == "served\n"
        os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: str(home) not in Path("/proc/self/mounts").read_text(), 60)


@pytest.mark.slow
def test_the_helper_exits_after_its_last_client(box, roomy):
    snapshot = box.snapshot()
    snapshot.persist()
    with Sandbox.restore(snapshot, cache_dir=roomy):
        pid = helper_pid(roomy)
        assert is_running(pid)
    assert eventually(lambda: not is_running(pid), 10)
    snapshot.delete()


def test_without_fuse_chains_are_still_right_and_incremental(monkeypatch, closing, caplog):
    monkeypatch.setattr(client, "fuse_problem", lambda: "it is absent")
    monkeypatch.setattr(views, "_caches_without_fuse", set())
    box = closing(Sandbox())
    output(box, "head -c 9M /dev/urandom >/file; sync; sum=$(cksum </file)")
    parent = box.snapshot()
    child = closing(Sandbox.restore(parent))
    output(child, "echo new >/other; sync")
    snapshot = child.snapshot()
    assert sum(size for x, size in layers(snapshot).items() if x not in layers(parent)) < 8 << 20
    check = '[ "$(dd if=/file iflag=direct bs=1M status=none | cksum)" = "$sum" ] && cat /other'
    assert output(closing(Sandbox.restore(snapshot)), check) == "new\n"
    assert caplog.text.count("Without FUSE (it is absent)") == 1
