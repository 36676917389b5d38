import hashlib
import random
import resource
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from unittest.mock import Mock

import psutil
import pytest

from agentenv_gym import InvalidState, LimitExceeded, Sandbox
from agentenv_gym.host import cpu, memory
from agentenv_gym.sandbox.idling import memory_budget, node_table
from agentenv_gym.settings import Settings
from agentenv_gym.storage.formats import lsmt
from agentenv_gym.storage.helper import client, views
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.vmm.interface import Shape
from tests.support import eventually, is_running, machine_of, output, python, vmm_pid

MIB = 1 << 20


def reaches(box, state):
    return eventually(lambda: box.state == state, 300)


def held_mib(box):
    return memory.private_bytes(vmm_pid(box)) / MIB


@pytest.mark.conformance
def test_a_quiet_vm_is_paused_then_suspended_and_wakes_as_it_was():
    with Sandbox(pause_after=0.3, suspend_after=None) as box:
        output(box, "value=kept; sleep infinity &")
        assert reaches(box, "paused")
        process = psutil.Process(vmm_pid(box))
        before = sum(process.cpu_times()[:2])
        time.sleep(2)
        assert sum(process.cpu_times()[:2]) - before <= 0.02
        started, seen = time.time(), float(output(box, "echo $EPOCHREALTIME"))
        assert started - 1 < seen < time.time() + 1
        with Sandbox.restore(box.snapshot(), pause_after=0.3, suspend_after=1) as twin:
            pid = vmm_pid(twin)
            assert reaches(twin, "suspended") and not is_running(pid)
            assert output(twin, "kill -0 $! && echo $value") == "kept\n"


@pytest.mark.slow
def test_a_paused_vm_never_wakes_for_a_timer_that_was_nearly_due(box):
    output(box, "python3 -c 'import time\nwhile 1: time.sleep(0.002)' & sleep 2")
    process = psutil.Process(vmm_pid(box))
    for _ in range(5):
        box.pause()
        time.sleep(0.2)
        before = process.num_ctx_switches().voluntary
        time.sleep(0.3)
        assert process.num_ctx_switches().voluntary - before <= 2
        assert output(box, "kill -0 $! && echo alive") == "alive\n"


@pytest.mark.parametrize(
    "job", ["sleep 3", "python3 -c 'import time; time.sleep(3)'", "timeout 3 md5sum /dev/zero"]
)
@pytest.mark.slow
def test_a_vm_whose_job_is_at_work_rests_only_when_that_is_done(job):
    with Sandbox(pause_after=0.2, suspend_after=0.4) as box:
        output(box, f"({job}; touch /done) &")
        assert reaches(box, "suspended")
        assert output(box, "echo /don[e]") == "/done\n"


@pytest.mark.conformance
@pytest.mark.parametrize(
    "waste",
    ["head -c 200M /dev/zero >/tmp/a; sync", "dd if=/dev/zero of=/dev/null bs=200M count=1"],
    ids=["page cache", "freed"],
)
@pytest.mark.slow
def test_memory_goes_back_to_the_host_and_snapshots_stay_right(waste):
    with Sandbox(pause_after=1) as box:
        checksum = output(box, "head -c 9M /dev/urandom | tee /dev/shm/data | cksum")
        before = held_mib(box)
        output(box, waste)
        assert eventually(lambda: held_mib(box) < before + 60, 300)
        with box.fork(1)[0] as child:
            for each in box, child:
                output(each, "dd if=/dev/zero of=/dev/null bs=50M count=1")
                assert output(each, "cksum </dev/shm/data") == checksum


@pytest.mark.conformance
@pytest.mark.parametrize("has_fuse", [True, False])
@pytest.mark.exhaustive
def test_a_clone_that_frees_inherited_data_harms_no_sibling(has_fuse, monkeypatch, closing):
    if not has_fuse:
        monkeypatch.setattr(client, "fuse_problem", lambda: "it is absent")
        monkeypatch.setattr(views, "_caches_without_fuse", set())
    parent = closing(Sandbox())
    checksum = output(parent, "head -c 40M /dev/urandom | tee /dev/shm/data | cksum")
    freeing, sibling = map(closing, parent.fork(2))

    def shared_memory():
        with (machine_of(sibling)._folder / "memory").open("rb") as file:
            return hashlib.file_digest(file, "sha1").digest()

    before = shared_memory()
    output(freeing, "cksum /dev/shm/data; rm /dev/shm/data; sleep 8")
    assert output(sibling, "cksum </dev/shm/data") == checksum
    assert shared_memory() == before


@pytest.mark.conformance
@pytest.mark.parametrize("budget", [None, 4096])
@pytest.mark.slow
def test_under_a_budget_a_vm_at_rest_gives_up_the_page_cache_that_is_its_alone(budget, closing):
    def cached_mib(*paths):
        command = ["fincore", "--bytes", "--noheadings", "--output=RES", *paths]
        return sum(map(int, subprocess.check_output(command).split())) / MIB

    def paused_holding(box):
        assert output(box, "cksum </dev/shm/data") == checksum
        box.pause()
        return cached_mib(machine_of(box)._folder / "memory")

    box = closing(Sandbox(memory_budget_mib=budget, pause_after=None))
    checksum = output(box, "head -c 20M /dev/urandom | tee /dev/shm/data | cksum")
    box.suspend()
    bundle = box._vm.lifecycle._suspension.bundle
    assert (cached_mib(bundle.folder / bundle.manifest.memory[-1]) < 1) == bool(budget)
    assert [paused_holding(box) < 1 for _ in range(2)] == [bool(budget), False]
    assert all(paused_holding(twin) > 20 for twin in list(map(closing, box.fork(2))))


@pytest.mark.exhaustive
def test_a_hundred_rounds_racing_against_the_idle_timer():
    generator, box = random.Random(0), Sandbox(pause_after=0.01, suspend_after=0.02)
    for number in range(100):
        output(box, f"trail+={number},; echo -n {number}, >>/trail")
        box.suspend() if number % 2 else time.sleep(generator.uniform(0, 0.6))
        if number % 10 == 0:
            (child,) = box.fork(1)
            time.sleep(generator.uniform(0, 0.5))
            pid = vmm_pid(box)
            box.close()
            assert eventually(lambda pid=pid: not is_running(pid))
            box = child
    with box:
        expected = "".join(f"{number}," for number in range(100))
        assert output(box, "echo -n $trail; cat /trail") == 2 * expected
    own = box._vm.lifecycle.row.folder
    assert eventually(lambda: not [*own.glob("suspended-*"), *node_table.rows(own)])


@pytest.mark.usefixtures("any_machine")
def test_closing_a_sandbox_while_it_wakes_leaves_no_vm():
    generator = random.Random(0)
    for _ in range(8):
        box = Sandbox()
        box.suspend()
        closer = threading.Timer(generator.uniform(0, 0.2), box.close)
        closer.start()
        with suppress(InvalidState):
            box.shell("true")
        closer.join()
        assert not is_running(vmm_pid(box))


@pytest.mark.usefixtures("any_machine")
def test_a_suspend_that_fails_leaves_the_vm_running(monkeypatch, caplog):
    def no_room(*arguments):
        raise OSError(28, "No space left on device")

    with Sandbox(pause_after=0.2, suspend_after=0.4) as box:
        with monkeypatch.context() as patch:
            patch.setattr(lsmt, "write", no_room)
            output(box, "value=kept")
            pid = vmm_pid(box)
            assert eventually(lambda: "No space" in caplog.text, 60)
            assert box.state == "running"
        assert (output(box, "echo $value"), vmm_pid(box)) == ("kept\n", pid)


@pytest.mark.usefixtures("any_machine")
def test_the_timers_outlive_a_lack_of_descriptors(caplog):
    with Sandbox(pause_after=None, suspend_after=None):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        with Sandbox(pause_after=None, suspend_after=None) as box:
            # Looking for room to prefetch opens a file at every tick.
            work = Mock(has_work=True, stages_done=0, advance=lambda: time.sleep(0.1))
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                box._vm.prefetch([work])
                time.sleep(0.4)
                assert eventually(lambda: "'timers' failed" in caplog.text, 60)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
                work.has_work = False
        assert "Too many open files" in caplog.text
        with Sandbox(pause_after=0.1, suspend_after=0.2) as box:
            assert reaches(box, "suspended")


@pytest.mark.usefixtures("stand_in")
def test_a_vm_that_waits_for_memory_says_so_lets_others_pass_and_has_a_deadline(
    new_cache, make, monkeypatch, caplog
):
    monkeypatch.setattr(memory_budget, "_REPORT_WAIT_SECONDS", 0)
    monkeypatch.setattr(memory_budget, "_LEAST_WAIT_SECONDS", 600)
    env = make(cache_dir=new_cache, memory_budget_mib=512, outage_timeout=0, standby=False)
    env.reset()
    env.unwrapped.sandbox.suspend()
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(memory_budget, "_overhead", lambda node: 600 * MIB)
        time.sleep(memory_budget._FRESH_SECONDS)
        step = thread.submit(env.step, "true")
        assert eventually(lambda: "A VM is waiting for memory" in caplog.text, 60)
        with Sandbox(cache_dir=new_cache, memory_budget_mib=4096) as other:
            assert output(other, "echo passed") == "passed\n" and not step.done()
        patch.setattr(memory_budget, "_LEAST_WAIT_SECONDS", 0)
        _, reward, terminated, truncated, info = step.result()
    assert (reward, terminated, truncated, info["env_error"]) == (0.0, False, True, True)
    assert "MiB of its budget of 512 MiB" in info["error"]
    env.reset()
    assert env.step("echo again")[0] == "again\n"


def test_a_start_that_is_stuck_loses_its_permit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_budget, "_STARTS_PER_CPU", 1)
    monkeypatch.setattr(memory_budget, "_PERMIT_SECONDS", 0.5)
    monkeypatch.setattr(cpu, "count", lambda: 1)
    node, times = Settings.load(cache_dir=tmp_path).node, []
    start = partial(
        memory_budget.admitted, node, Shape(1, 512), lambda _: times.append(time.time())
    )
    with start(), start():
        assert times[1] - times[0] > 0.4


@pytest.mark.slow
def test_the_budget_counts_actors_and_the_file_helper_but_leaves_vms_a_share(
    new_cache, make_vec, caplog
):
    envs = make_vec(1, cache_dir=new_cache, standby=False)
    envs.reset()
    cache = Cache(new_cache)
    (actor,), (helper,) = node_table.actors(cache), client.running_helpers(cache).values()
    assert psutil.Process(actor).cmdline()[0].startswith("ray::Worker")

    def counted_mib(budget):
        node = Settings.load(cache_dir=new_cache, memory_budget_mib=budget).node
        return memory_budget._overhead(node) / MIB

    held_mib = (memory.private_bytes(actor) + memory.private_bytes(helper)) / MIB
    assert counted_mib(4096) == pytest.approx(held_mib, abs=8) and not caplog.text
    assert counted_mib(192) == 64 < held_mib and "leaves little" in caplog.text


def test_a_vm_that_can_never_fit_is_refused_at_once():
    with pytest.raises(LimitExceeded, match="512 MiB can never fit in memory_budget_mib=256"):
        Sandbox(memory_budget_mib=256)


@pytest.mark.slow
def test_vms_that_all_wake_at_once_take_turns(monkeypatch, new_cache, closing):
    monkeypatch.setattr(memory_budget, "_STARTS_PER_CPU", 2)
    monkeypatch.setattr(cpu, "count", lambda: 1)
    boxes, counts = [closing(Sandbox(cache_dir=new_cache)) for _ in range(8)], set()
    for box in boxes:
        box.suspend()
    with ThreadPoolExecutor(len(boxes)) as threads:
        answers = [threads.submit(output, box, "echo awake") for box in boxes]
        while not all(answer.done() for answer in answers):
            rows = node_table.rows(boxes[0]._vm.lifecycle.row.folder)
            counts.add(sum(row.state == "starting" for row in rows))
            time.sleep(0.02)
    assert [answer.result() for answer in answers] == ["awake\n"] * 8
    # A VM gives up its start permit a moment before the node's table says that it runs.
    assert 2 <= max(counts) <= 4


@pytest.mark.slow
def test_the_budget_takes_the_longest_idle_vm_unless_another_is_far_larger(new_cache, closing):
    def asked_to_go():
        settings = boxes[0]._vm.node
        (helper,) = client.running_helpers(Cache(new_cache)).values()
        held = sum(map(memory.private_bytes, [helper, *map(vmm_pid, boxes)]))
        assert memory_budget._make_room(settings, held - MIB) == pytest.approx(held, abs=8 * MIB)
        return [rows.pop() for _ in range(len(rows))]

    boxes = [closing(Sandbox(cache_dir=new_cache, pause_after=None)) for _ in range(2)]
    rows = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(node_table.Row, "ask_to_suspend", lambda row: rows.append(row.pid))
        output(boxes[0], "true")
        time.sleep(memory_budget._NEW_SECONDS)
        # A VM that wakes from a pause is not new, and counts for no more than it holds.
        boxes[1].pause()
        output(boxes[1], "true")
        assert asked_to_go() == [vmm_pid(boxes[0])]
        output(boxes[1], "exec 7< <(dd if=/dev/zero bs=200M count=1); head -c 1 <&7")
        for box in boxes:
            output(box, "true")
        time.sleep(3)
        assert asked_to_go() == [vmm_pid(boxes[1])]


CROWD = """
    import sys
    from agentenv_gym import Sandbox
    boxes = []
    for number in range(4):
        boxes.append(box := Sandbox())
        box.shell(f"head -c 50M /dev/zero >/dev/shm/data; echo {number} >/dev/shm/name")
    print("".join(box.shell("cat /dev/shm/name").output for box in boxes).split())
    input()
"""


def node_mib(cache):
    return sum(memory.private_bytes(row.pid) for row in node_table.node_rows(cache)) / MIB


@pytest.mark.exhaustive
def test_guests_that_outgrow_the_budget_are_suspended_afterwards(new_cache, closing):
    settings = {"cache_dir": new_cache, "memory_budget_mib": 512, "suspend_after": None}
    boxes = [closing(Sandbox(**settings)) for _ in range(3)]
    for box in boxes:
        output(box, "exec 7< <(dd if=/dev/zero bs=170M count=1 status=none); head -c 1 <&7")

    assert eventually(lambda: node_mib(Cache(new_cache)) <= 512, 120)
    assert [int(output(box, "wc -c <&7")) for box in boxes] == [170 * MIB - 1] * 3


@pytest.mark.exhaustive
def test_the_budget_holds_across_processes(roomy):
    Sandbox().close()
    budget, cache, peak, states = 512, Cache(roomy / "cache"), 0, set()
    settings = {"AGENTENV_MEMORY_BUDGET_MIB": budget, "AGENTENV_CACHE_DIR": cache.root}

    with python(CROWD, **settings) as one, python(CROWD, **settings) as two:
        with ThreadPoolExecutor() as threads:
            answers = [threads.submit(each.stdout.readline) for each in (one, two)]
            while not all(answer.done() for answer in answers):
                peak = max(peak, node_mib(cache))
                states.update(row.state for row in node_table.node_rows(cache))
                time.sleep(0.05)
        assert [answer.result() for answer in answers] == ["['0', '1', '2', '3']\n"] * 2
        assert len(node_table.node_rows(cache)) == 8 and "suspended" in states
        for each in one, two:
            each.communicate("\n")
    # Two guests may be growing at any moment, and a busy one is never suspended.
    assert budget / 2 < peak < budget + 2 * 60
