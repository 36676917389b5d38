import random

import pytest

from agentenv_gym.evaluation.estimates import Count, pass_at


def figures(k, *counts):
    estimate = pass_at(k, [Count(*each) for each in counts])
    return estimate and pytest.approx([estimate[x] for x in ("value", "low", "high")], abs=1e-4)


def test_one_task_has_wilsons_interval():
    assert figures(1, (2, 10)) == [0.2, 0.0567, 0.5098]
    assert figures(1, (0, 4)) == [0, 0, 0.4899]
    # 1 - C(8, 2) / C(10, 2), and 1 - (1 - p)^2 at both ends.
    assert figures(2, (2, 10)) == [17 / 45, 0.1102, 0.7597]


def test_episodes_that_always_agree_count_as_one_and_unrelated_ones_each():
    assert figures(1, *[(4, 4)] * 2, *[(0, 4)] * 8) == figures(1, (2, 10)).expected
    assert figures(1, (1, 5), (1, 5)) == figures(1, (2, 10)).expected


def test_tasks_weigh_the_same_and_one_with_too_few_episodes_is_left_out():
    counts = [Count(1, 1), Count(1, 4), Count(0, 0)]
    assert (pass_at(1, counts)["value"], pass_at(1, counts)["tasks"]) == (0.625, 2)
    assert (pass_at(4, counts)["value"], pass_at(4, counts)["tasks"]) == (1, 1)
    assert pass_at(5, counts) is None


@pytest.mark.parametrize("k", [1, 4])
def test_the_interval_holds_the_true_rate_about_95_times_in_100(k):
    draw, hits = random.Random(0), 0
    rates = [0, 0.1, 0.5, 1]
    truth = sum(1 - (1 - rate) ** k for rate in rates) / len(rates)
    for _ in range(400):
        tasks = draw.choices(rates, k=30)
        estimate = pass_at(k, [Count(sum(draw.random() < p for _ in range(4)), 4) for p in tasks])
        hits += estimate["low"] <= truth <= estimate["high"]
    assert 0.92 <= hits / 400 <= 0.98
