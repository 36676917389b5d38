import errno

import pytest

from agentenv_gym import Sandbox
from agentenv_gym.guest.constants import GUEST_ADDRESS
from tests.support import output

pytestmark = pytest.mark.conformance


def test_capabilities_are_dockers(box):
    assert output(box, "id -u; grep CapEff /proc/self/status") == "0\nCapEff:\t00000000a80425fb\n"


@pytest.mark.parametrize(
    "attempt",
    [
        "echo c >/proc/sysrq-trigger",
        "echo x >/proc/sys/kernel/core_pattern",
        "mknod /disk b 254 32 && head -c1 /disk",
        "mknod /dev/disk b 254 32 && head -c1 /dev/disk",
        "mount -t tmpfs x /mnt",
        "unshare --user --map-root-user true",
        "ls /proc/1/root/run/disk",
        "echo max >/sys/fs/cgroup/memory.max",
        "pgrep python",
    ],
)
def test_the_machine_is_out_of_reach(box, attempt):
    assert box.shell(attempt).exit_code not in (0, 127)


def test_nothing_of_the_hosts_environment_is_inside(monkeypatch):
    monkeypatch.setenv("SECRET_OF_THE_TRAINER", "1")
    with Sandbox() as box:
        names = {line.partition("=")[0] for line in output(box, "env").splitlines()}
    assert names == {"HOME", "HOSTNAME", "LANG", "PATH", "PWD", "SHLVL", "_"}


def test_loopback_is_the_only_network_and_terminals_work(box):
    assert output(box, "ls /sys/class/net; cat /sys/class/net/lo/flags") == "lo\n0x9\n"
    assert (
        output(box, "python3 -c 'import os; print(os.ttyname(os.openpty()[1]))'") == "/dev/pts/0\n"
    )


def test_the_container_looks_like_dockers(box):
    seen = {
        "ulimit -n; ulimit -Hn; ulimit -u": "1048576\n1048576\nunlimited\n",
        "hostname; printenv HOSTNAME; cat /etc/hostname": "sandbox\n" * 3,
        "getent ahostsv4 localhost main sandbox | awk '/STREAM/ {print $1}' | uniq": (
            f"127.0.0.1\n{GUEST_ADDRESS}\n"
        ),
        "(: </dev/tcp/sandbox/9) 2>&1 | grep -om1 refused": "refused\n",
        "ls /.dockerenv; grep -c ' /dev/mqueue ' /etc/mtab": "/.dockerenv\n1\n",
        "cat /proc/self/cgroup; grep -cx 1 /sys/fs/cgroup/cgroup.procs": "0::/\n1\n",
        "ps -o args= 1; grep -zc ^LANG= /proc/1/environ": "sleep infinity\n1\n",
        "echo log >/proc/1/fd/1; stat -c %a /dev/shm; grep Groups /proc/self/status | xargs": (
            "1777\nGroups: 0\n"
        ),
    }
    assert {script: output(box, script) for script in seen} == seen


def test_orphans_are_reaped(box):
    assert "Z" not in output(box, "(true &); (true &); sleep 1; ps -e -o stat=")


@pytest.mark.slow
def test_running_out_of_memory_kills_only_the_glutton(box):
    assert box.shell("kept=yes; tail /dev/zero", timeout=600).exit_code == 137
    assert output(box, "echo $kept") == "yes\n"


@pytest.mark.slow
def test_a_full_disk_leaves_the_shell_working():
    with Sandbox(disk_mib=32, memory_mib=192) as box:
        assert "No space left" in box.shell("cat /dev/zero >/fill").output
        with pytest.raises(OSError) as caught:
            box.write_file("/more", bytes(1 << 20))
        assert caught.value.errno == errno.ENOSPC
        assert output(box, "rm /fill; echo freed") == "freed\n"


@pytest.mark.exhaustive
def test_the_disk_holds_more_than_the_memory():
    with Sandbox(memory_mib=192) as box:
        box.shell("head -c 250M /dev/zero >/big; echo end >>/big", timeout=600)
        with box.fork(1)[0] as child:
            assert output(child, "stat -c %s /big; tail -c4 /big") == "262144004\nend\n"
