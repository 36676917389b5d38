"""`placement="cluster"`: sandboxes whose VMs are in Ray actors."""

import asyncio
import gc
import os
import socket

import psutil
import pytest

from agentenv_gym import (
    AsyncSandbox,
    GuestError,
    HostError,
    InvalidArgument,
    InvalidState,
    Sandbox,
    SetupError,
    load_tasks,
)
from agentenv_gym.cluster.nodes import Capacity, Cluster
from agentenv_gym.cluster.parcels import Parcel
from agentenv_gym.cluster.remote_series import RemoteSeries
from agentenv_gym.episode.task_set import TaskSet
from agentenv_gym.settings import Settings
from agentenv_gym.storage.local.cache import Cache
from tests.ray_cluster import two_nodes
from tests.support import (
    eventually,
    is_running,
    output,
    read_until,
    write_files,
    write_task,
)

ECHO_SERVER = """
import socket
with socket.create_server(("127.0.0.1", 7000)) as server:
    print("ready", flush=True)
    client, _ = server.accept()
    client.sendall(client.recv(99).upper())
"""


@pytest.fixture
def far(ray_running):
    with Sandbox(placement="cluster") as box:
        yield box


def pids(box):
    """Return the ids of the actor's process and of the VMM."""
    return box._vm.apply(lambda vm: (os.getpid(), vm.lifecycle._machine.vmm.pid))


def test_commands_files_processes_and_ports_reach_a_vm_in_an_actor(far, tmp_path):
    assert pids(far)[0] != os.getpid()
    assert output(far, "cd /tmp; name=far; echo $name") == "far\n"
    data = os.urandom(3 << 20)
    assert far.run("cat", input=data, max_output_bytes=4 << 20).stdout == data
    with pytest.raises(FileNotFoundError):
        far.read_file("/absent")
    far.upload(write_files(tmp_path / "in", {"a/b": "text\n"}), "/work")
    assert far.changes("/work")["/work/a/b"] == "added" and "+text" in far.diff("/work")
    far.download("/work", tmp_path / "out")
    assert (tmp_path / "out/a/b").read_text() == "text\n"
    with far.start(["python3", "-c", ECHO_SERVER]) as server, far.forward(7000) as address:
        read_until(server, b"ready")
        with socket.create_connection(address) as connection:
            connection.sendall(b"hello")
            assert connection.recv(99) == b"HELLO"
        assert server.wait() == 0


@pytest.mark.slow
def test_forks_and_snapshots_stay_on_the_cluster_and_end_with_their_handles(far):
    output(far, "name=kept")
    far.suspend()
    assert far.state == "suspended"
    (twin,), snapshot = far.fork(1), far.snapshot()
    far.close()
    assert far.state == "closed"
    with pytest.raises(InvalidState, match="closed"):
        far.run("true")
    restored = Sandbox.restore(snapshot)
    snapshot.delete()
    assert [output(box, "echo $name") for box in (twin, restored)] == ["kept\n"] * 2
    vmms = [pids(twin)[1], pids(restored)[1]]
    del twin, restored
    gc.collect()
    assert eventually(lambda: not any(map(is_running, vmms)), 60)


@pytest.mark.slow
def test_calls_overlap_and_cancelling_one_ends_its_command(ray_running):
    async def main():
        async with await AsyncSandbox.create(placement="cluster") as box:
            calls = [asyncio.create_task(x) for x in (box.run("sleep 777"), box.shell("sleep 777"))]
            while (await box.run("pgrep -xfc 'sleep 777'")).output != "2\n":
                await asyncio.sleep(0.1)
            for call in calls:
                call.cancel()
            while (await box.run("pgrep -xf 'sleep 777'")).exit_code == 0:
                await asyncio.sleep(0.1)
            return (await box.shell("echo free")).output

    assert asyncio.run(asyncio.wait_for(main(), 50)) == "free\n"


@pytest.mark.slow
def test_blame_is_as_for_a_local_vm_and_a_lost_actor_is_replaced(far):
    with Sandbox(placement="cluster", privileged=True) as hostile:
        with pytest.raises(GuestError):
            hostile.run("mount -t proc proc /mnt; echo c >/mnt/sysrq-trigger")
        assert hostile.state == "lost"
    (twin,) = far.fork(1)
    psutil.Process(pids(twin)[1]).kill()
    with pytest.raises(HostError):
        twin.run("true")
    actor, vmm = pids(far)
    psutil.Process(actor).kill()
    with pytest.raises(HostError, match="actor was lost"):
        far.run("true")
    assert far.state == "lost" and eventually(lambda: not is_running(vmm))
    with Sandbox(placement="cluster") as box:
        assert output(box, "echo again") == "again\n"


def test_a_single_env_is_refused_and_a_vector_env_is_on_the_cluster_anyway(make, make_vec):
    with pytest.raises(InvalidArgument, match="make_vec"):
        make(placement="cluster").reset()
    assert not make_vec(1, placement="cluster").reset()[1]["env_error"].any()


def test_a_parcel_keeps_modes_links_and_times_and_follows_a_shared_environment(tmp_path):
    shared = write_files(tmp_path / "shared", {"run": "echo"})
    (shared / "run").chmod(0o2775)
    os.utime(shared / "run", (1e9, 1e9))
    (shared / "link").symlink_to("/etc/passwd")
    folder = write_files(tmp_path / "task", {"task.toml": ""})
    (folder / "environment").symlink_to(shared)
    parcel = Parcel.of(folder)
    (folder / "task.toml").touch()
    assert Parcel.of(folder) == parcel
    copy = parcel.check_out(Cache(Settings.load().cache_dir)) / "environment"
    status = (copy / "run").stat()
    assert (status.st_mode & 0o7777, status.st_mtime) == (0o2775, 1e9)
    assert not copy.is_symlink() and str((copy / "link").readlink()) == "/etc/passwd"


@pytest.mark.exhaustive
def test_a_driver_without_a_vmm_has_its_sandboxes_on_another_node(s3_server, shared_ray, tmp_path):
    shared_ray.stop()
    (task,) = load_tasks(write_task(tmp_path / "sent", **{"environment/word": "blue"}))
    with two_nodes(driver_has_vmm=False) as nodes:
        with pytest.raises(SetupError, match="is missing"):
            Sandbox()
        with pytest.raises(InvalidArgument, match="store that all nodes share"):
            Sandbox(placement="cluster", store=tmp_path / "store")
        box = Sandbox(task=task, placement="cluster")
        assert box._vm.apply(lambda vm: vm.node.cache_dir.name) == "other"
        assert output(box, "name=$(cat word); echo $name") == "blue\n"
        snapshot = box.snapshot()
        snapshot.persist()
        with Sandbox.restore(snapshot.id, placement="cluster") as restored:
            assert output(restored, "echo $name") == "blue\n"
        nodes.kill_node(nodes.nodes[1])
        with pytest.raises(HostError):
            box.run("true")
        box.close()
        with pytest.raises(HostError, match="no node is left"):
            Sandbox.restore(snapshot)


@pytest.mark.parametrize(("settings", "expected"), [({}, 4544), ({"memory_mib": 600}, 600)])
def test_placement_counts_the_memory_that_a_task_asks_for(
    settings, expected, tmp_path, s3, make_vec, monkeypatch
):
    def place(cluster, sizes_mib, promised_mib=None):
        raise InterruptedError(sizes_mib)

    monkeypatch.setattr(Cluster, "place", place)
    folder = write_task(tmp_path / "large", "[environment]\nmemory_mb = 4096")
    (task,), settings = load_tasks(folder), settings | {"store": s3}
    for start, sizes in [
        (lambda: make_vec(3, tasks=task, vms_per_actor=2, **settings), [2 * expected, expected]),
        (lambda: Sandbox(task=task, placement="cluster", **settings), [expected]),
        (lambda: RemoteSeries(TaskSet(task, Settings.load(**settings))).begin(task), [expected]),
    ]:
        with pytest.raises(InterruptedError) as raised:
            start()
        assert raised.value.args == (sizes,)


def test_a_large_vm_makes_the_next_ones_go_to_another_node(ray_running, monkeypatch):
    cluster = Cluster(Settings.load())
    free = {name: Capacity(frozenset(), gib << 30) for name, gib in {"a": 10, "b": 9}.items()}
    monkeypatch.setattr(cluster, "_candidates", lambda: dict.fromkeys(free, 1))
    monkeypatch.setattr(cluster, "_survey", lambda: free)
    assert cluster.place([8192, 512, 512, 512]) == ["a", "b", "b", "b"]
    assert cluster.place([512], promised_mib={"b": 8192}) == ["a"]
