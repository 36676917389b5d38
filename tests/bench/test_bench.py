import json
import sys
from contextlib import ExitStack, closing

import pytest

from agentenv_gym import HostError
from agentenv_gym.bench import episodes
from agentenv_gym.bench.figures import Figures
from agentenv_gym.bench.player import Timings
from agentenv_gym.bench.session import QUICK, Session
from agentenv_gym.bench.subjects import BASELINE, FLOOR, OURS, PODMAN
from tests.support import ROOT, command, needs_root


@pytest.mark.conformance
@pytest.mark.exhaustive
def test_bench_sets_us_beside_the_floor(ray_running):
    import ray

    # A Ray of its own would not start in an emulated KVM host, as `SharedRay` explains.
    address = ray.get_runtime_context().gcs_address
    parts = "back-to-back", "steps", "snapshots", "clones", "throughput"
    options = "--quick", "--no-peers", "--json"
    result = command("bench", *parts, *options, ray_warns=True, RAY_ADDRESS=address)
    report = json.loads(result.stdout or pytest.fail(result.stderr))
    figures = report["figures"]
    for measure in "step echo (ms)", "snapshot (ms)", "idle clone (MiB)", "2 envs (steps/s)":
        assert figures[measure].keys() == {OURS, FLOOR}
        assert all(0 < each["p50"] <= each["p99"] for each in figures[measure].values())
    returned, answered = (figures[f"reset back to back{x} (ms)"][OURS] for x in ("", " and ls"))
    assert returned["count"] == 3 and returned["p50"] < answered["p50"]
    assert len(report["targets"]) == 3 and OURS in report["host"]["versions"]


@pytest.mark.conformance
@pytest.mark.slow
def test_the_floor_runs_commands_and_its_fork_has_the_state_of_its_parent():
    with ExitStack() as stack:
        parent = Session(QUICK, None, stack).started(stack, FLOOR)[FLOOR]
        parent.step("kept=yes; echo first >file")
        parent.snapshot()
        parent.step("echo second >>file")
        child = stack.enter_context(closing(parent.fork()))
        assert child.step("echo $kept; cat file") == "yes\nfirst\nsecond\n"
        parent.reset()
        assert parent.step("echo $kept; ls") == "\n"
        with pytest.raises(HostError, match="failed on the bare VMM"):
            parent.step("false")


@needs_root
@pytest.mark.exhaustive
def test_episodes_are_played_in_us_in_a_baseline_and_in_podman(offline):
    files = ROOT / ".venv/debian-with-pytest.tar"
    options = "--quick", "--json", f"--podman-files={files}", f"--baseline={sys.executable}"
    result = command("bench", "episodes", "start-up", *options)
    report = json.loads(result.stdout or pytest.fail(result.stderr))
    for mode in "thinking", "no thinking":
        for measure in "rate (episodes/s)", "CPU (s/episode)", "wait in all (ms)":
            each = report["figures"][f"{mode}: {measure}"]
            assert each.keys() == {OURS, BASELINE, PODMAN} and all(x["p50"] for x in each.values())
    assert len(report["targets"]) == 4


def test_episodes_that_earn_less_or_are_other_ones_give_no_figures():
    ours = Timings([["a", "b"]], [1, 1])
    with pytest.raises(HostError, match=r"the solution of b earned 0\.5 in podman"):
        episodes._check(PODMAN, Timings([["a", "b"]], [1, 0.5]), ours)
    with pytest.raises(HostError, match="baseline drew other tasks"):
        episodes._check(BASELINE, Timings([["b", "a"]], [1, 1]), ours)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["step"], "unknown part 'step'. Did you mean 'steps'"),
        (["--plot=a.gif"], "must end with one of .png"),
        (["--plot=/nowhere/a.png"], "/nowhere is not a folder"),
    ],
)
def test_bench_refuses_bad_input_before_it_measures(arguments, message):
    result = command("bench", *arguments)
    assert result.returncode == 1 and message in result.stderr


def test_a_target_is_judged_by_medians_and_only_when_both_sides_were_measured():
    figures = Figures()
    for subject, values in (OURS, [2, 4, 900]), (FLOOR, [1]), (PODMAN, [200]):
        for value in values:
            figures.add("step echo (ms)", subject, value)
    assert [tuple(each.values()) for each in figures.verdicts()] == [
        ("step echo: podman ÷ ours", 50, "at least 50", True),
        ("step echo: ours ÷ bare VMM", 4, "at most 3", False),
    ]
