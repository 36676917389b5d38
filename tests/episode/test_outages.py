"""While the store is down, episodes wait. That costs the policy nothing, and no other episode."""

import hashlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import gymnasium as gym
import pytest

from agentenv_gym.bench.services.proxy import DROP
from agentenv_gym.sandbox.vm.client import channel
from agentenv_gym.storage.stores import lease
from agentenv_gym.storage.stores.interface import RANGE_TIMEOUT_SECONDS
from tests import oci
from tests.support import SHELL, eventually, exhaustive, machine_of, pays_if, write_task

pytestmark = pytest.mark.slow

FILES = [random.Random(number).randbytes(6 << 20) for number in range(3)]
LIMITS = """
artifacts = ["/answer"]
[agent]
timeout_sec = 4
[verifier]
timeout_sec = 4
environment_mode = "{mode}"
[environment]
docker_image = "{image}"
"""


def reading(number):
    """Return a script that reads a part of a file that nothing has read ahead, and its output."""
    digest = hashlib.md5(FILES[number][5 << 20 :][:4096]).hexdigest()
    return f"dd if=/data/{number} bs=4k skip=1280 count=1 2>/dev/null | md5sum", f"{digest}  -\n"


@pytest.fixture(scope="module")
def s3(s3_server):
    """One store for all these tests, so that their templates are built once."""
    return f"s3://tests/outages-{os.getpid()}"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    data = oci.layer(*(oci.entry(f"data/{n}", each) for n, each in enumerate(FILES)))
    return oci.layout(tmp_path_factory.mktemp("image"), oci.busybox(), data)


@pytest.fixture
def start(proxy, s3, image, roomy, make):
    """Return a function that starts an episode on a node that has read little of its image."""

    def start(mode="separate", test=None, **settings):
        script, printed = reading(2)
        test = test or pays_if(
            f"[ \"$(timeout 2 {script})\" = '{printed.strip()}' ] && [ -e /answer ]"
        )
        task = write_task(roomy / "task", LIMITS.format(mode=mode, image=image), test)
        with closing(gym.make(SHELL, tasks=task, store=s3)) as builder:
            builder.reset()
        defaults = {"outage_timeout": 600, "standby": False}
        env = make(tasks=task, store=s3, cache_dir=roomy / "empty", **defaults | settings)
        env.reset()
        env.unwrapped.sandbox.shell(reading(0)[0])
        return env

    return start


def go_down(proxy):
    proxy.intercept = lambda request: DROP


@pytest.mark.conformance
def test_an_outage_is_logged_counted_and_not_the_policys_time(start, proxy, monkeypatch, caplog):
    env, (script, printed) = start(), reading(1)
    monkeypatch.setattr(channel, "SILENCE_SECONDS", 3)
    go_down(proxy)
    threading.Timer(10, proxy.mend).start()
    observation, _, terminated, truncated, info = env.step(script)
    assert (observation, terminated, truncated, info["timed_out"]) == (printed, *[False] * 3)
    assert "A VM is waiting for its image" in caplog.text
    assert eventually(lambda: env.unwrapped.stats()["outages"]["wait_seconds"] > 5)


@pytest.mark.exhaustive
def test_a_request_that_hangs_is_made_again_and_a_later_timeout_is_the_policys(start, proxy):
    env, (script, printed) = start(), reading(1)
    proxy.flowing.clear()
    threading.Timer(RANGE_TIMEOUT_SECONDS + 1, proxy.mend).start()
    observation, _, terminated, _, info = env.step(f"{script}; sleep 999")
    assert (observation, info["timed_out"], info["env_error"]) == (printed, True, False)
    assert terminated


def test_past_the_limit_the_episode_is_lost_and_the_next_one_works(start, proxy):
    env, (script, printed) = start(outage_timeout=1), reading(1)
    go_down(proxy)
    _, reward, terminated, truncated, info = env.step(script)
    assert (reward, terminated, truncated, info["env_error"]) == (0.0, False, True, True)
    assert "outage_timeout is 1 s" in info["error"]
    proxy.mend()
    env.reset()
    assert env.step(script)[0] == printed


@pytest.mark.parametrize("mode", [exhaustive("separate"), "shared"])
def test_tests_whose_own_time_limit_an_outage_has_broken_are_run_again(start, proxy, mode, caplog):
    env = start(mode)
    env.step("touch /answer")
    # Only the image's data is held back, so the grader's VM starts and its tests begin. It is held
    # for long enough that a second VM waits for the very read that the first one began.
    layer, back_at = machine_of(env.unwrapped.sandbox)._files.manifest.image[2], []

    def hold_back_the_data(request):
        if layer in request:
            back_at.append(time.monotonic() + 7)
            time.sleep(max(0, back_at[0] - time.monotonic()))

    proxy.intercept = hold_back_the_data
    _, reward, terminated, _, info = env.step("submit")
    assert (reward, terminated, info["error"]) == (1.0, True, "")
    assert "Grading again" in caplog.text


def test_tests_that_a_cold_cache_has_made_too_slow_are_run_again(start, proxy, caplog):
    # Each of these reads is a request of its own, and together they take longer than is allowed.
    read = "dd if=/data/$file bs=4k skip=$((n * 128)) count=1 of=/dev/null"
    reads = f"for n in 11 9 7 5 3 1; do for file in 1 2; do {read}; done; done"
    env = start(test=pays_if(f"began=$(date +%s); {reads}; [ $(($(date +%s) - began)) -lt 4 ]"))
    layer = machine_of(env.unwrapped.sandbox)._files.manifest.image[2]
    proxy.intercept = lambda request: time.sleep(0.4 * (layer in request))
    assert env.step("submit")[1] == 1.0
    assert "Grading again" in caplog.text


def test_an_episode_that_needs_nothing_from_the_store_is_not_held_up(start, proxy, monkeypatch):
    def play():
        env.reset()
        return env.step(f"{reading(0)[0]}; touch /answer")[0], env.step("submit")[1]

    monkeypatch.setattr(lease, "LIFE_SECONDS", 6)
    stuck, env = start(), start()
    # A VM does not touch quite the same pages each time, so all of its template is read first.
    for path in machine_of(env.unwrapped.sandbox)._files.views.paths.values():
        if not path.name.startswith(("image", "disk")):
            path.read_bytes()
    expected = [play() for _ in range(2)][-1]
    go_down(proxy)
    with ThreadPoolExecutor(2) as threads:
        try:
            waiting = threads.submit(stuck.step, reading(1)[0])
            # By now the node's lease on its layers is overdue.
            time.sleep(lease.LIFE_SECONDS)
            assert threads.submit(play).result(120) == expected == (reading(0)[1], 1.0)
            assert not waiting.done()
        finally:
            proxy.mend()
    assert waiting.result()[0] == reading(1)[1]
