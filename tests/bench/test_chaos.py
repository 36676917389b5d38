import json
import random
from unittest.mock import Mock

import pytest

from agentenv_gym.bench import holdings
from agentenv_gym.bench.chaos.player import Player
from tests.support import command, needs_root


def chaos(*options):
    result = command("bench", "chaos", "--json", *options)
    report = json.loads(result.stdout or pytest.fail(result.stderr[-9999:]))
    assert (report["problems"], result.returncode) == ([], 0), result.stderr[-9999:]
    return report


@needs_root
@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_two_minutes_of_every_fault_give_no_wrong_reward_and_leave_nothing():
    report = chaos("--minutes", "2")
    counts = report["counts"]
    assert len(report["faults"]) == 12 and counts["episodes graded"] > 0
    assert counts["snapshots restored"] == counts["snapshots persisted"] > 0


@needs_root
@pytest.mark.exhaustive
@pytest.mark.timeout(1500)
def test_no_episode_is_lost_while_the_store_and_the_registry_are_down_for_90_s():
    report = chaos("--minutes", "2", "--outage", "90")
    assert report["longest_round_seconds"] > 80 and "episodes lost" not in report["counts"]


@pytest.mark.parametrize(
    ("info", "problem"),
    [({"env_error": [False]}, "a wrong reward"), ({"env_error": [True]}, "a loss that no kill")],
)
def test_a_wrong_result_and_a_loss_without_a_cause_are_problems(info, problem):
    started = {"env_id": [0], "error": [""], "env_error": [False]}
    envs = Mock(num_envs=1)
    envs.recv.side_effect = [
        (["instruction"], [0.0], [False], [False], started),
        ([""], [0.0], [True], [False], started | info),
    ]
    player = Player(envs, 0, may_have_harmed=lambda since: False)
    player.play_round()
    assert [each[: len(problem)] for each in player.problems] == [problem]


def test_a_leak_shows_as_growth_and_noise_does_not():
    noise = random.Random(0)
    samples = [{"leak": 100 + 2 * n, "flat": noise.uniform(95, 105)} for n in range(20)]
    grown = {name: trend.has_grown for name, trend in holdings.trends(samples).items()}
    assert grown == {"leak": True, "flat": False}


def test_chaos_runs_alone():
    assert "run it alone" in command("bench", "chaos", "steps").stderr
