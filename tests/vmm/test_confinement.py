import os
import subprocess
from pathlib import Path

import pytest

from agentenv_gym import Sandbox
from agentenv_gym.host import cgroups, privileges
from agentenv_gym.vmm import backend_name, jail, log
from tests.support import eventually, is_running, machine_of, output, python, vmm_pid, write_files

pytestmark = pytest.mark.conformance


def status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def test_the_vmm_has_no_privileges_and_none_of_our_variables(box):
    pid = vmm_pid(box)
    assert int(status(pid)["CapEff"][0], 16) == 0
    assert b"AGENTENV" not in Path(f"/proc/{pid}/environ").read_bytes()
    if backend_name(box._vm.node) == "qemu":
        assert (status(pid)["NoNewPrivs"], status(pid)["Seccomp_filters"] >= ["2"]) == (["1"], True)


@pytest.mark.skipif(not privileges.spare_user(), reason="only root has other users to hand out")
def test_each_vmm_is_a_user_of_its_own(box):
    with box.fork(1)[0] as child:
        users = [status(vmm_pid(each))["Uid"] for each in (box, child)]
    assert len({*users[0]}) == 1 and "0" not in users[0] and users[0] != users[1]
    if backend_name(box._vm.node) == "firecracker":
        seen = set(os.listdir(f"/proc/{vmm_pid(box)}/root"))
        assert {"memory", "image", "dev"} <= seen and not {"etc", "usr", "proc"} & seen


@pytest.mark.skipif(not privileges.spare_user(), reason="only root can jail a VMM")
def test_a_jail_has_its_files_whatever_their_paths_and_may_write_only_to_one(tmp_path):
    folder = tmp_path / "a b\t#\\040é"
    program = '#!/bin/sh\ncd "$JAIL"; cat disk image; echo x >>disk; echo x >>image\n'
    write_files(folder, {"disk": "1", "image": "2", "firecracker": "", "jailer": program})
    (folder / "jailer").chmod(0o755)
    files = {name: folder / name for name in ("disk", "image")}
    command, root = jail.prepare(folder / "firecracker", 1, folder, files, writable="disk")
    done = subprocess.run(command, env=os.environ | {"JAIL": str(root)}, capture_output=True)
    assert done.stdout == b"12" and b"Read-only" in done.stderr
    assert [path.read_text() for path in (*files.values(), root / "disk")] == ["1x\n", "2", ""]


def test_without_another_user_a_vm_still_boots_and_forks(monkeypatch):
    monkeypatch.setattr(privileges, "spare_user", lambda: None)
    with Sandbox(memory_mib=192, disk_mib=32) as box:
        output(box, "value=kept")
        with box.fork(1)[0] as child:
            assert output(child, "echo $value") == "kept\n"
            assert status(vmm_pid(child))["Uid"][0] == str(os.getuid())


def test_a_vmm_dies_with_its_owner_although_a_fork_of_that_lives():
    code = """
        import os, sys
        from agentenv_gym import Sandbox
        box = Sandbox()
        if os.fork():
            print(box._vm.lifecycle._machine.vmm.pid)
        sys.stdin.read()
    """
    with python(code) as owner:
        pid = int(owner.stdout.readline())
        owner.kill()
        assert eventually(lambda: not is_running(pid))


@pytest.mark.skipif(not cgroups.home(), reason="this process cannot make cgroup v2 groups")
def test_the_vmm_is_limited_by_a_cgroup_that_goes_with_it():
    with Sandbox() as box:
        name = Path(f"/proc/{vmm_pid(box)}/cgroup").read_text().split("/")[-1].strip()
        group = cgroups.home() / name
        assert (group / "memory.max").read_text() == f"{1024 << 20}\n"
        for controller, limit in ("cpu", "200000 100000\n"), ("pids", "256\n"):
            if controller in cgroups.controllers(cgroups.home()):
                assert (group / f"{controller}.max").read_text() == limit
    assert not group.exists()


@pytest.mark.slow
def test_a_guest_that_floods_its_console_fills_no_more_than_the_log_and_runs_on(monkeypatch):
    with Sandbox(privileged=True):
        monkeypatch.setattr(log, "MAX_BYTES", 4096)
    with Sandbox(privileged=True) as box:
        output(box, "mknod /tmp/console c 4 64; yes flood | head -c 20000 >/tmp/console")
        assert os.stat(f"/proc/{vmm_pid(box)}/fd/1").st_size == 4096
        assert output(box, "echo on") == "on\n"
        # A restored QEMU drops its guest's console.
        assert ("flood" in machine_of(box).vmm.log()) == (backend_name(box._vm.node) != "qemu")


def test_the_log_refuses_what_does_not_fit_and_keeps_its_end():
    full = log.Log()
    flood = subprocess.run(["yes", "flood"], stdout=full.file, stderr=subprocess.DEVNULL)
    assert flood.returncode and os.fstat(full.file.fileno()).st_size == log.MAX_BYTES
    full.close()
    assert full.tail().count("flood") > 300
