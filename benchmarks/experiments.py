"""False verdicts and power of the experiments' statistics: python -m benchmarks.experiments

Simulated shops enrol users for 60 days, and the result is read once a day.
"""

import argparse
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from nextitem.service.analytics.experiments import GROUP_COUNT
from nextitem.service.analytics.statistics import ArmSample, Metric, compare_arms

DAY_COUNT = 60
CONVERSION_RATE = 0.05
TARGET_POWER = 0.8
SEARCH_RANGES: dict[Metric, tuple[int, int]] = {  # of the number of users
    "click_rate": (8_000, 128_000),
    "conversion_rate": (32_000, 512_000),
    "revenue_per_user": (128_000, 2_048_000),
}


class Scenario(NamedTuple):
    metric: Metric
    user_count: int
    shares: Sequence[float] = (0.5, 0.5)
    spending: str = "lognormal"  # or "pareto", whose variance is infinite
    lift: float = 0  # of every arm but the control


def simulate_arm(
    random: np.random.Generator, scenario: Scenario, share: float, lift: float
) -> list[ArmSample]:
    """Return the arm's cumulative counts at the end of each day."""
    cell_count = DAY_COUNT * GROUP_COUNT  # a cell is one day of one group
    users = random.poisson(scenario.user_count * share / cell_count, cell_count)
    exposures = users.astype(float)
    if scenario.metric == "click_rate":
        cells = np.arange(cell_count).repeat(users)
        lists = np.ceil(random.lognormal(0.7, 1, len(cells))).astype(int)
        clicks = random.binomial(lists, random.beta(0.5, 4.5, len(cells)) * 0.7 * (1 + lift))
        exposures = np.bincount(cells, lists, cell_count)
        totals = outcomes = np.bincount(cells, clicks, cell_count)
    else:
        totals = outcomes = buyers = random.binomial(users, CONVERSION_RATE * (1 + lift))
    if scenario.metric == "revenue_per_user":
        # Each buyer has a level of spending, and may order again on later days.
        order_counts = random.geometric(0.6, buyers.sum())
        levels = (
            random.pareto(1.5, len(order_counts)) + 1
            if scenario.spending == "pareto"
            else random.lognormal(0, 1, len(order_counts))
        )
        values = 30 * levels.repeat(order_counts) * random.lognormal(0, 0.5, order_counts.sum())
        delays = random.geometric(0.1, len(values))
        delays[order_counts.cumsum() - order_counts] = 0
        cells = np.arange(cell_count).repeat(buyers).repeat(order_counts) + delays * GROUP_COUNT
        totals = np.bincount(cells, values, cell_count)[:cell_count]
        outcomes = np.bincount(cells, minlength=cell_count)[:cell_count]
    cumulative = np.array([totals, exposures, users, outcomes], float)
    cumulative = cumulative.reshape(4, DAY_COUNT, GROUP_COUNT).cumsum(axis=1)
    return list(map(ArmSample, *cumulative[:2], *cumulative[2:].sum(axis=2).tolist(), strict=True))


def get_fixed_boundary(outcome_count: float, alpha: float) -> float:
    return NormalDist().inv_cdf(1 - alpha / 2)


def run_trials(
    scenario: Scenario, trial_count: int, seed: int = 0
) -> Iterator[list[Sequence[ArmSample]]]:
    """Yield each trial's samples, of shape [days, arms]."""
    random = np.random.default_rng(seed)
    for _ in range(trial_count):
        arms = [
            simulate_arm(random, scenario, share, scenario.lift if index else 0)
            for index, share in enumerate(scenario.shares)
        ]
        yield list(zip(*arms, strict=True))


def measure_verdict_rate(
    scenario: Scenario, trial_count: int, *, is_sequential: bool = True, is_daily: bool = True
) -> float:
    """Return the share of trials with a verdict: any if there is no lift, and else a gain."""
    verdicts = {"gain"} if scenario.lift else {"gain", "loss"}
    options = {} if is_sequential else {"boundary": get_fixed_boundary}
    return np.mean(
        [
            any(
                comparison.verdict in verdicts
                for arms in (days if is_daily else days[-1:])
                for comparison in compare_arms(scenario.metric, arms, **options)
            )
            for days in run_trials(scenario, trial_count)
        ]
    ).item()


def find_required_users(metric: Metric, trial_count: int, is_sequential: bool) -> int:
    """Return the users, in two equal arms, with which `TARGET_POWER` of trials find a 10% lift."""
    low, high = SEARCH_RANGES[metric]
    while high > 1.05 * low:
        middle = round((low * high) ** 0.5)
        power = measure_verdict_rate(
            Scenario(metric, middle, lift=0.1),
            trial_count,
            is_sequential=is_sequential,
            is_daily=is_sequential,
        )
        low, high = (low, middle) if power >= TARGET_POWER else (middle, high)
    return round(high, -3)


NULL_SCENARIOS = [
    Scenario("revenue_per_user", 3_000),
    Scenario("revenue_per_user", 300_000),
    Scenario("revenue_per_user", 30_000, spending="pareto"),
    Scenario("revenue_per_user", 30_000, (0.1, 0.9)),
    Scenario("revenue_per_user", 30_000, (0.1, 0.9), "pareto"),
    Scenario("revenue_per_user", 30_000, (0.25,) * 4),
    Scenario("conversion_rate", 30_000),
    Scenario("click_rate", 30_000, (0.1, 0.9)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000)
    trial_count = parser.parse_args().trials
    print(
        "| Metric | Users | Shares | Spending | False verdicts | A fixed-length test, read daily |"
    )
    for scenario in NULL_SCENARIOS:
        sequential = measure_verdict_rate(scenario, trial_count)
        fixed = measure_verdict_rate(scenario, trial_count, is_sequential=False)
        shares = ", ".join(map(str, scenario.shares))
        spending = scenario.spending if scenario.metric == "revenue_per_user" else ""
        print(
            f"| `{scenario.metric}` | {scenario.user_count:,} | {shares} | {spending} "
            f"| {sequential:.1%} | {fixed:.1%} |",
            flush=True,
        )
    print("\n| Metric | Users to find a 10% lift | A fixed-length test, read once | Ratio |")
    for metric in SEARCH_RANGES:
        sequential, fixed = (
            find_required_users(metric, trial_count // 2, is_sequential)
            for is_sequential in (True, False)
        )
        print(
            f"| `{metric}` | {sequential:,} | {fixed:,} | {sequential / fixed:.1f}x |", flush=True
        )


if __name__ == "__main__":
    main()
