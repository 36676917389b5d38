import json

import pytest

from agentenv_gym.bench.figures import Figures
from agentenv_gym.bench.subjects import FLOOR, OURS, PODMAN
from tests.support import command


@pytest.mark.conformance
@pytest.mark.exhaustive
def test_bench_sets_us_beside_the_floor(offline):
    parts = "back-to-back", "steps", "snapshots", "clones", "throughput"
    report = json.loads(command("bench", *parts, "--quick", "--no-peers", "--json").stdout)
    figures = report["figures"]
    for measure in "step echo (ms)", "snapshot (ms)", "idle clone (MiB)", "2 envs (steps/s)":
        assert figures[measure].keys() == {OURS, FLOOR}
        assert all(0 < each["p50"] <= each["p99"] for each in figures[measure].values())
    returned, answered = (figures[f"reset back to back{x} (ms)"][OURS] for x in ("", " and ls"))
    assert returned["count"] == 3 and returned["p50"] < answered["p50"]
    assert len(report["targets"]) == 3 and OURS in report["host"]["versions"]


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
    for subject, values in (OURS, [2, 4, 900]), (FLOOR, [1]), (PODMAN, [100]):
        for value in values:
            figures.add("step echo (ms)", subject, value)
    assert [tuple(each.values()) for each in figures.verdicts()] == [
        ("step echo: podman ÷ ours", 25, "at least 25", True),
        ("step echo: ours ÷ bare VMM", 4, "at most 3", False),
    ]
