import time

import pytest

from agentenv_gym import Sandbox
from tests.support import output

pytestmark = pytest.mark.conformance

SERVER = """
python3 -c '
import itertools, socket
server = socket.create_server(("127.0.0.1", 7000))
open("/ready", "w").close()
for count in itertools.count(1):
    with server.accept()[0] as client:
        client.sendall(b"%d " % count)
' &
until [ -e /ready ]; do sleep 0.2; done
"""
STATE = 'cat </dev/tcp/localhost/7000; echo "$name $PWD $(<file)"'


def test_all_state_survives_a_fork_and_then_diverges(box, closing):
    output(box, f"{SERVER}\ncd /tmp; name=parent; echo first >file")
    assert output(box, STATE) == "1 parent /tmp first\n"
    left, right = map(closing, box.fork(2))
    assert [output(each, STATE) for each in (box, left, right)] == ["2 parent /tmp first\n"] * 3
    output(left, f"name=left; echo left >file; {STATE}")
    output(right, "name=right; cd /var; echo right >file")
    assert output(box, STATE) == "3 parent /tmp first\n"
    box.close()
    assert output(left, STATE) == "4 left /tmp left\n"
    assert output(right, STATE) == "3 right /var right\n"


@pytest.mark.slow
def test_every_generation_keeps_its_memory_and_disk(closing):
    box = closing(Sandbox())
    for number in range(8):
        # A direct write reaches the disk alone, and the variable lives in memory alone.
        write = f"dd of=/disk bs=4096 seek={number} conv=sync,notrunc oflag=direct status=none"
        output(box, f"trail+={number}; printf {number} | {write}")
        parent, box = box, closing(box.fork(1)[0])
        output(parent, "trail=spoilt; dd if=/dev/zero of=/disk bs=4096 count=9 oflag=direct")
        parent.close()
    read = r"dd if=/disk bs=4096 iflag=direct status=none | tr -d '\0'"
    assert output(box, f"echo $trail; {read}") == "01234567\n01234567"


@pytest.mark.slow
def test_a_fork_in_the_middle_of_writing_is_consistent(box, closing):
    output(box, "for i in {1..12}; do seq 100000 >/f$i; sync /f$i; done &")
    child = closing(box.fork(1)[0])
    check = (
        "wait; for f in /f?*; do dd if=$f iflag=direct bs=1M status=none | cksum; done | uniq -c"
    )
    sums = {each.shell(check, timeout=600).output.strip() for each in (box, child)}
    assert sums == {"12 " + output(box, "seq 100000 | cksum").strip()}


def test_copies_read_different_random_bytes(box, closing):
    family = [box, *map(closing, box.fork(3))]
    assert len({output(each, "od -N16 -tx1 /dev/urandom") for each in family}) == 4


def test_fresh_sandboxes_draw_different_shell_randoms(box, closing):
    draws = {output(each, "echo $RANDOM $RANDOM $RANDOM") for each in (box, closing(Sandbox()))}
    assert len(draws) == 2


@pytest.mark.exhaustive
def test_the_clock_is_right_a_minute_later(box, closing):
    snapshot = box.snapshot()
    box.pause()
    time.sleep(60)
    for sandbox in box, closing(Sandbox.restore(snapshot)):
        output(sandbox, ":")
        before = time.time()
        guest = float(output(sandbox, "echo $EPOCHREALTIME"))
        assert before - 1 < guest < time.time() + 1
