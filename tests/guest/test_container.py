import errno

import pytest

from agentenv_gym import Sandbox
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
        "ls /proc/1/root/",
        "pgrep python",
    ],
)
def test_the_machine_is_out_of_reach(box, attempt):
    assert box.shell(attempt).exit_code not in (0, 127)


def test_nothing_of_the_hosts_environment_is_inside(monkeypatch):
    monkeypatch.setenv("SECRET_OF_THE_TRAINER", "1")
    with Sandbox() as box:
        names = {line.partition("=")[0] for line in output(box, "env").splitlines()}
    assert names == {"HOME", "LANG", "PATH", "PWD", "SHLVL", "_"}


def test_loopback_is_the_only_network_and_terminals_work(box):
    assert output(box, "ls /sys/class/net; cat /sys/class/net/lo/flags") == "lo\n0x9\n"
    assert (
        output(box, "python3 -c 'import os; print(os.ttyname(os.openpty()[1]))'") == "/dev/pts/0\n"
    )


def test_orphans_are_reaped(box):
    assert "Z" not in output(box, "(true &); (true &); sleep 1; ps -e -o stat=")


def test_running_out_of_memory_kills_only_the_glutton(box):
    assert box.shell("kept=yes; tail /dev/zero", timeout=600).exit_code == 137
    assert output(box, "echo $kept") == "yes\n"


def test_a_full_disk_leaves_the_shell_working():
    with Sandbox(disk_mib=32, memory_mib=192) as box:
        assert "No space left" in box.shell("cat /dev/zero >/fill").output
        with pytest.raises(OSError) as caught:
            box.write_file("/more", bytes(1 << 20))
        assert caught.value.errno == errno.ENOSPC
        assert output(box, "rm /fill; echo freed") == "freed\n"


def test_the_disk_holds_more_than_the_memory():
    with Sandbox(memory_mib=192) as box:
        box.shell("head -c 250M /dev/zero >/big; echo end >>/big", timeout=600)
        with box.fork(1)[0] as child:
            assert output(child, "stat -c %s /big; tail -c4 /big") == "262144004\nend\n"
