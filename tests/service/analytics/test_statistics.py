import runpy
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest

from nextitem.service.analytics.experiments import GROUP_COUNT
from nextitem.service.analytics.statistics import (
    ArmSample,
    Comparison,
    compare_arms,
    detect_sample_ratio_mismatch,
)

Scenario, measure_verdict_rate, run_trials = itemgetter(
    "Scenario", "measure_verdict_rate", "run_trials"
)(runpy.run_path(Path(__file__).parents[3] / "benchmarks/experiments.py"))


def build_sample(user_count, lists_per_user, click_count):
    groups = np.arange(user_count) % GROUP_COUNT
    clicks = np.bincount(groups[:click_count], minlength=GROUP_COUNT).astype(float)
    lists = np.bincount(groups, minlength=GROUP_COUNT) * float(lists_per_user)
    return ArmSample(clicks, lists, user_count, click_count)


def compare_click_rates(arm, control):
    [comparison] = compare_arms("click_rate", [build_sample(*control), build_sample(*arm)])
    return comparison


def test_identical_arms_read_daily_get_a_verdict_in_at_most_5_percent_of_1000_trials():
    assert measure_verdict_rate(Scenario("revenue_per_user", 30_000), 1_000) <= 0.05


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario("revenue_per_user", 30_000, (0.1, 0.9), "pareto"),
        Scenario("conversion_rate", 30_000, (0.25,) * 4),
    ],
)
def test_false_verdicts_stay_rare_with_unequal_shares_or_several_arms(scenario):
    assert measure_verdict_rate(scenario, 200) <= 0.05


def test_fixed_length_boundary_read_daily_gives_many_false_verdicts():
    scenario = Scenario("revenue_per_user", 30_000)
    assert measure_verdict_rate(scenario, 100, is_sequential=False) > 0.15


def test_a_10_percent_lift_in_conversion_is_found_with_200_000_users():
    assert measure_verdict_rate(Scenario("conversion_rate", 200_000, lift=0.1), 100) > 0.8


@pytest.mark.parametrize("metric", ["revenue_per_user", "conversion_rate", "click_rate"])
def test_intervals_contain_the_true_lift_on_every_day(metric):
    is_covered = [
        all(
            not comparison.interval or comparison.interval[0] <= 0.3 <= comparison.interval[1]
            for arms in days
            for comparison in compare_arms(metric, arms)
        )
        for days in run_trials(Scenario(metric, 6_000, lift=0.3), 100)
    ]
    assert np.mean(is_covered) >= 0.95


@pytest.mark.parametrize(("arm", "control"), [((2, 1, 1), (1, 1, 1)), ((400, 1, 0), (400, 1, 0))])
def test_compare_arms_is_too_early_with_few_users_or_no_clicks(arm, control):
    assert compare_click_rates(arm, control) == Comparison(None, None, "too_early")


def test_compare_arms_gives_a_loss_for_no_clicks_in_400_lists():
    lift, (low, high), verdict = compare_click_rates((400, 1, 0), (100, 1, 20))
    assert (lift, low, verdict) == (-1, -1, "loss")
    assert -0.9 < high < -0.3


def test_compare_arms_is_unclear_if_a_few_users_got_all_of_those_lists():
    assert compare_click_rates((10, 40, 0), (100, 1, 20)).verdict == "unclear"


def test_compare_arms_gives_a_finite_interval_and_no_lift_if_the_control_has_no_click():
    lift, (low, high), verdict = compare_click_rates((400, 1, 80), (400, 1, 0))
    assert (lift, verdict) == (None, "gain")
    assert 2 < low < high < np.inf


def test_compare_arms_gives_a_nonempty_interval_if_every_list_is_clicked():
    low, high = compare_click_rates((40, 1, 40), (40, 1, 40)).interval
    assert low < -0.03 and high > 0.03


@pytest.mark.parametrize(("lost_share", "expected_rate"), [(0, 0), (0.05, 1)])
def test_detect_sample_ratio_mismatch_flags_only_an_arm_that_loses_users(lost_share, expected_rate):
    random, shares = np.random.default_rng(0), [0.4, 0.3, 0.3]
    daily_means = 2_000 * np.array(shares) * [1, 1, 1 - lost_share]
    trials = random.poisson(daily_means, (200, 60, 3)).cumsum(axis=1).tolist()
    flags = [any(detect_sample_ratio_mismatch(day, shares) for day in days) for days in trials]
    assert np.mean(flags) == pytest.approx(expected_rate, abs=0.01)
