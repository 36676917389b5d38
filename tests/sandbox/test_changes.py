"""`Sandbox.changes` and `Sandbox.diff`."""

import pytest

from agentenv_gym import GuestError, InvalidArgument, Sandbox, Task
from agentenv_gym.guest import protocol as wire
from tests.support import client_told, output

SETUP = """
mkdir -p one/deep two; echo 1 >one/deep/file; echo 2 >two/file; seq 9 >numbers; echo x >mode
rm /etc/issue; mv /etc/apt /etc/apt-moved; head -c 3M /dev/zero >large
"""


@pytest.fixture
def prepared(closing):
    task = Task("changes", "Change files.", files={"environment/setup.sh": SETUP})
    return closing(Sandbox(task=task, disk_mib=32))


@pytest.mark.conformance
def test_changes_are_counted_from_the_template_and_carry_over_to_forks(prepared, closing):
    assert prepared.changes() == {}
    output(
        prepared,
        "echo 10 >>numbers; chmod 700 mode; rm -r two /etc/debian_version; mkdir new; ln -s a new/b"
        "\ntouch /etc/passwd one/deep/file; cp /etc/shells /s; mv /s /etc/shells",
    )
    expected = {
        "/app/mode": "changed",
        "/app/new": "added",
        "/app/new/b": "added",
        "/app/numbers": "changed",
        "/app/two": "deleted",
        "/app/two/file": "deleted",
    }
    assert prepared.changes() == expected | {"/etc/debian_version": "deleted"}
    assert closing(prepared.fork(1)[0]).changes(".") == expected
    assert prepared.changes("/nowhere") == {}


def test_no_change_can_be_hidden(prepared):
    output(
        prepared,
        """
        cp -p large /tmp/then; printf x | dd of=large conv=notrunc; touch -r /tmp/then large
        rm /tmp/then; mv one old; mv two one; mv /etc/apt-moved/apt.conf.d /etc/apt-moved/other
        rm -r /etc/default; mkdir /etc/default; touch $'odd\\n\\xff'
        rm /usr/bin/{find,ls,stat,python3,bash}
        """,
    )
    found = prepared.changes()
    expected = {
        "/app/large": "changed",
        "/app/one/file": "added",
        "/app/one/deep/file": "deleted",
        "/app/old/deep/file": "added",
        "/app/odd\n\udcff": "added",
        "/etc/apt-moved/apt.conf.d/70debconf": "deleted",
        "/etc/apt-moved/other/70debconf": "added",
        "/etc/default/useradd": "deleted",
        "/usr/bin/bash": "deleted",
    }
    assert {path: found.get(path) for path in expected} == expected
    with prepared._vm.using() as machine:
        inspector = machine.guest.inspector
        assert inspector.revert(inspector.changes()) == ["/app/large"]
    assert prepared.changes() == {"/app/large": "changed"}


def test_a_diff_shows_text_names_the_rest_and_is_bounded(prepared):
    output(
        prepared, "sed -i s/5/five/ numbers; echo >>large; chmod 700 mode; printf a >z; rm two/*"
    )
    assert prepared.diff() == (
        "/app/large was changed, and is binary or too large to show\n"
        "/app/mode was changed, with mode 700\n"
        "--- /app/numbers\n+++ /app/numbers\n@@ -2,7 +2,7 @@\n 2\n 3\n 4\n-5\n+five\n 6\n 7\n 8\n"
        "--- /app/two/file\n+++ /dev/null\n@@ -1 +0,0 @@\n-2\n"
        "--- /dev/null\n+++ /app/z\n@@ -0,0 +1 @@\n+a\n\\ No newline at end of file\n"
    )
    output(prepared, "seq 100000 >long")
    cut = prepared.diff("long", max_bytes=500)
    assert 450 < len(cut) <= 500 and cut.endswith("left out]\n")
    with pytest.raises(InvalidArgument, match="max_bytes"):
        prepared.diff(max_bytes=-1)


@pytest.mark.parametrize(
    "row",
    [
        ["/a/../b", "added", "1", "1", ""],
        ["b", "added", "1", "1", ""],
        ["/b", "moved", "1", "1", ""],
        ["/b", "added", "x", "1", ""],
        ["/b", "added"],
    ],
)
def test_a_malformed_list_of_changes_is_the_guests_fault(row):
    guest = client_told(wire.Rows("".join(f"{x}\0" for x in row).encode(), is_last=True))
    with pytest.raises(GuestError, match="malformed"):
        guest.inspector.changes()
