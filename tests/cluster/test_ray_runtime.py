"""These run whole trainers, each with a Ray of its own."""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from agentenv_gym import HostError
from agentenv_gym.cluster import ray_runtime
from agentenv_gym.cluster.ray_runtime import _left_running, temp_root
from agentenv_gym.settings import Settings
from tests.support import (
    ROOT,
    eventually,
    exhaustive,
    free_port,
    held_open,
    is_running,
    printed_by,
    python,
)

pytestmark = pytest.mark.usefixtures("offline")

TRAINER = """
    import sys, gymnasium as gym
    envs = gym.make_vec("agentenv_gym:AgentEnv/Shell-v0", 2, tasks=sys.argv[1], step_timeout=999)
    envs.reset()
    envs.snapshot([0])
    envs.send(["sleep 999"], [0])
    print("ready")
    match input():
        case "close":
            envs.close()
            input()
        case "drop":
            del envs
            input()
        case "wait":
            envs.recv()
"""
EPISODE = """
    import sys, gymnasium as gym
    def episode():
        envs = gym.make_vec("agentenv_gym:AgentEnv/Shell-v0", 1, tasks=sys.argv[1])
        envs.reset()
        return envs
    def finish(envs):
        print(envs.step(["printf played"])[0][0])
        envs.close()
"""


def scratch_folders(processes):
    roots = Settings.load().cache_dir / "scratch", temp_root()
    return {folder for folder in held_open(processes) if folder.parent in roots}


@pytest.mark.parametrize(
    "ending", ["SIGKILL", *map(exhaustive, ["close", "drop", "exit", "SIGINT"])]
)
@pytest.mark.slow
def test_nothing_of_ours_is_left(tasks, ending):
    with python(TRAINER, tasks) as trainer:
        try:
            assert trainer.stdout.readline() == "ready\n"
            family = psutil.Process(trainer.pid).children(recursive=True)
            names = [each.name() for each in family]
            assert "raylet" in names and sum(x.startswith(("qemu", "firecr")) for x in names) == 2
            assert {each.nice() for each in family} == {os.nice(0)}
            folders = scratch_folders([trainer, *family])
            print("wait" if ending.startswith("SIG") else ending, file=trainer.stdin, flush=True)
            if ending == "SIGINT":
                os.killpg(trainer.pid, signal.SIGINT)
            if ending == "SIGKILL":
                trainer.kill()
            assert eventually(lambda: not any(is_running(each.pid) for each in family), 10)
        finally:
            trainer.kill()
    assert printed_by(EPISODE + "    finish(episode())", tasks) == "played"
    assert len(folders) >= 3 and eventually(lambda: not any(map(Path.exists, folders)))


@pytest.mark.exhaustive
def test_rays_can_follow_one_another_and_start_from_a_thread(tasks):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    finish(episode())
    with ThreadPoolExecutor() as threads:
        envs = threads.submit(episode).result()
    other = episode()
    finish(envs)
    finish(other)
    import ray
    print(ray.is_initialized())
    """
    assert printed_by(EPISODE + code, tasks).split() == ["played"] * 3 + ["False"]


@pytest.mark.slow
def test_a_running_ray_is_used_and_left_running(tasks, tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    code = """
    import ray
    from agentenv_gym import InvalidState
    ray.init(num_cpus=0, include_dashboard=False)
    finish(episode())
    print(ray.get(ray.put("running")))
    envs = episode()
    ray.shutdown()
    try:
        finish(envs)
    except InvalidState as error:
        print(error)
    """
    quiet = {"HOME": tmp_path, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0, "RAY_USAGE_STATS_ENABLED": 0}
    lines = printed_by(EPISODE + code, tasks, **quiet).splitlines()
    assert lines == ["played", "running", "Ray was shut down under this vector env: make a new one"]


def test_a_ray_that_was_started_by_hand_is_joined_only_while_it_lives(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert _left_running() is None and not caplog.text
    (tmp_path / "ray").mkdir()
    note, port = tmp_path / "ray/ray_current_cluster", free_port()
    note.write_text(f"127.0.0.1:{port}\n")
    with socket.create_server(("127.0.0.1", port)):
        assert _left_running() == f"127.0.0.1:{port}"
    assert _left_running() is None and f"127.0.0.1:{port} is gone" in caplog.text
    for damaged in ("", "127.0.0.1", "127.0.0.1:port"):
        note.write_text(damaged)
        assert _left_running() is None


@pytest.mark.parametrize("address", ["auto", "127.0.0.1:PORT", "ray://127.0.0.1:PORT"])
def test_a_dead_ray_is_an_error_and_is_not_waited_for(address, tmp_path, monkeypatch):
    port = str(free_port())
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").write_text(f"127.0.0.1:{port}")
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", address.replace("PORT", port))
    # "auto" would also find the Ray of another test among the host's processes.
    monkeypatch.setattr("ray._private.services.find_gcs_addresses", set)
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("this would wait for minutes"))
    monkeypatch.setattr("ray.is_initialized", bool)
    monkeypatch.setattr(ray_runtime, "_ours", ExitStack())
    with pytest.raises(HostError, match=f"no Ray answers at .*{port}"), ray_runtime.running():
        pass


@pytest.mark.slow
def test_prometheus_gets_the_figures_of_an_actor(tasks, tmp_path):
    code = """
    import pathlib, re, time, ray, requests
    from ray.cluster_utils import Cluster
    port, head = int(sys.argv[2]), {"num_cpus": 1, "include_dashboard": False}
    head["_system_config"] = {"metrics_report_interval_ms": 500}
    cluster = Cluster(initialize_head=True, head_node_args=head | {"metrics_export_port": port})
    ray.init(cluster.address)
    envs = episode()
    wanted, page = r'^ray_agentenv_memory\\{.*figure="allocated_mib".*process=.* 512.0$', ""
    login = {"Authorization": f"Bearer {(pathlib.Path.home() / '.ray/auth_token').read_text()}"}
    while not re.search(wanted, page, re.MULTILINE):
        time.sleep(0.5)
        page = requests.get(f"http://127.0.0.1:{port}/metrics", headers=login).text
    groups = set(re.findall(r"^ray_agentenv_(\\w+)", page, re.MULTILINE))
    print(groups == set(envs.unwrapped.stats()))
    envs.close()
    """
    extras = ROOT / ".venv/ray-default"
    assert extras.exists(), f"{extras} is missing: `make test` installs it"
    ray_runtime.forbid_metadata_probes(tmp_path)
    with tempfile.TemporaryDirectory() as short:
        Path(short, "ray").mkdir()
        own = {"HOME": tmp_path, "RAY_TMPDIR": short, "PYTHONPATH": extras}
        variables = ray_runtime.PRIVATE_VARIABLES | own | {"RAY_ADDRESS": ""}
        assert printed_by(EPISODE + code, tasks, free_port(), **variables).endswith("True")


def watch_the_only_way_out(command):
    """In a new namespace whose default route ends in our hands, print where packets were sent."""
    tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tun, 0x400454CA, struct.pack("16sH22x", b"sink", 0x1001))
    Path("/proc/sys/net/ipv6/conf/sink/disable_ipv6").write_text("1")
    for line in (
        "address add 192.0.2.1/24 dev sink",
        "link set sink up",
        "route add default dev sink",
    ):
        subprocess.run(["ip", *line.split()], check=True)
    subprocess.run(command, check=True)
    # One packet of our own shows that the watch works.
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("192.0.2.2", 9))
    with open(tun, "rb", buffering=0) as packets:
        print(
            *(socket.inet_ntoa(packet[16:20]) for packet in iter(lambda: packets.read(9999), None))
        )


@pytest.mark.parametrize("prelude", ["", "import ray"])
@pytest.mark.slow
def test_our_ray_contacts_nothing_beyond_loopback(tasks, prelude):
    code = prelude + textwrap.dedent(EPISODE)
    code += "envs = episode(); import ray, time; time.sleep(5)\n"
    code += "print(ray.nodes()[0]['NodeManagerAddress']); finish(envs)"
    watcher = (
        "import sys, tests.cluster.test_ray_runtime as t; t.watch_the_only_way_out(sys.argv[1:])"
    )
    command = ["scripts/offline", sys.executable, "-c", watcher, sys.executable, "-c", code, tasks]
    variables = {x: y for x, y in os.environ.items() if x != "AWS_EC2_METADATA_DISABLED"}
    printed = subprocess.check_output(command, cwd=ROOT, env=variables, text=True)
    assert printed.split() == ["127.0.0.1", "played", "192.0.2.2"]
