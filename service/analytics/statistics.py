"""The lift of one arm over the control, with an interval that is valid whenever it is read.

Each arm is counted in groups of whole users, so the spread between its groups measures how much
users differ. A total is modelled as an overdispersed Poisson count. Each arm's rate has a score
interval, which holds at small counts and at zero, and the two are combined by the method of
variance estimates recovery (MOVER). The critical value is the boundary of a normal mixture
sequential test, in place of a fixed quantile.
"""

from collections.abc import Callable, Sequence
from math import expm1, lgamma, log, sqrt
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Metric = Literal["revenue_per_user", "conversion_rate", "click_rate"]
Verdict = Literal["too_early", "gain", "loss", "unclear"]
Boundary = Callable[[float, float], float]  # (outcome_count, alpha) -> z-score

ALPHA = 0.05  # the probability of any false verdict, over all arms and all readings

_MIN_GROUP_COUNT = 8  # groups that have users; fewer give no usable variance
_MIN_COUNT_LIMIT = 0.0005  # Jeffreys' lower limit for a count of zero; it keeps a ratio finite
_MIXTURE_OUTCOME_COUNT = 50  # the boundary is tightest at about 8 times this many outcomes
_SAMPLE_RATIO_ALPHA = 0.001
_SAMPLE_RATIO_PRIOR_USERS = 100


class Comparison(NamedTuple):
    lift: float | None = None
    interval: tuple[float, float] | None = None
    verdict: Verdict = "too_early"


class ArmSample(NamedTuple):
    """One arm's metric, which is `totals.sum() / exposures.sum()`."""

    totals: NDArray[np.float64]  # [groups]: revenue, converted users or clicks
    exposures: NDArray[np.float64]  # [groups]: users, or lists for a click rate
    user_count: float
    outcome_count: float  # the purchases, converted users or clicks behind `totals`

    @property
    def group_count(self) -> int:
        return int(np.count_nonzero(self.exposures))

    @property
    def total(self) -> float:
        return max(0.0, float(self.totals.sum()))

    @property
    def rate(self) -> float:
        return self.total / max(1.0, float(self.exposures.sum()))

    @property
    def total_variance(self) -> float:
        residuals = self.totals - self.rate * self.exposures
        return float(residuals @ residuals) * self.group_count / (self.group_count - 1)

    def estimate_dispersion(self, prior_total: float) -> float:
        """Return variance / total, smoothed by one further user who adds `prior_total`."""
        return (self.total_variance + prior_total**2) / (self.total + prior_total)

    def compute_limits(self, dispersion: float, z_score: float) -> tuple[float, float]:
        """Return the score interval of `rate`."""
        # Student's t quantile for `z_score`, by Wallace's approximation.
        freedom = self.group_count - 1
        t_score = sqrt(freedom * expm1(z_score**2 / (freedom - 0.5)))
        count = self.total / dispersion
        centre, radius = count + t_score**2 / 2, t_score * sqrt(count + t_score**2 / 4)
        scale = dispersion / float(self.exposures.sum())
        return max(centre - radius, _MIN_COUNT_LIMIT) * scale, (centre + radius) * scale


def compute_sequential_boundary(outcome_count: float, alpha: float) -> float:
    """Return the z-score that a true null crosses at any time with probability under `alpha`."""
    information = max(0.5, outcome_count / _MIXTURE_OUTCOME_COUNT)
    return sqrt((1 + 1 / information) * log((1 + information) / alpha**2))


def compare_arms(
    metric: Metric, arms: Sequence[ArmSample], boundary: Boundary = compute_sequential_boundary
) -> list[Comparison]:
    """Compare each arm after the first with the first, which is the control.

    Args:
        metric: What the samples measure.
        arms: At least two. `ALPHA` is divided among the comparisons (Bonferroni).
        boundary: The critical value. The benchmark passes a fixed-length test's.
    """
    control, *treatments = arms
    alpha = ALPHA / len(treatments)
    return [
        _compare_pair(
            metric, arm, control, boundary(arm.outcome_count + control.outcome_count, alpha)
        )
        for arm in treatments
    ]


def detect_sample_ratio_mismatch(user_counts: Sequence[int], shares: Sequence[float]) -> bool:
    """Whether the arms' sizes contradict `shares`, by a sequential Dirichlet-multinomial test."""
    log_bayes_factor = lgamma(_SAMPLE_RATIO_PRIOR_USERS)
    log_bayes_factor -= lgamma(_SAMPLE_RATIO_PRIOR_USERS + sum(user_counts))
    for user_count, share in zip(user_counts, shares, strict=True):
        prior = _SAMPLE_RATIO_PRIOR_USERS * share
        log_bayes_factor += lgamma(prior + user_count) - lgamma(prior) - user_count * log(share)
    return log_bayes_factor > -log(_SAMPLE_RATIO_ALPHA)


def _compare_pair(metric: Metric, arm: ArmSample, control: ArmSample, z_score: float) -> Comparison:
    if min(arm.group_count, control.group_count) < _MIN_GROUP_COUNT:
        return Comparison()
    if not arm.total and not control.total:
        return Comparison()
    if metric == "revenue_per_user":
        arm_dispersion, control_dispersion = _estimate_revenue_dispersions(arm, control)
    else:
        arm_dispersion, control_dispersion = map(_estimate_count_dispersion, (arm, control))
    arm_low, arm_high = arm.compute_limits(arm_dispersion, z_score)
    control_low, control_high = control.compute_limits(control_dispersion, z_score)
    low = _compute_min_ratio(arm.rate, min(arm.rate, arm_low), control.rate, control_high)
    high = 1 / _compute_min_ratio(max(control.rate, control_low), control_low, arm.rate, arm_high)
    verdict: Verdict = "gain" if low > 1 else "loss" if high < 1 else "unclear"
    lift = arm.rate / control.rate - 1 if control.rate else None
    return Comparison(lift, (low - 1, high - 1), verdict)


def _estimate_count_dispersion(arm: ArmSample) -> float:
    """While few groups have a click, the prior is a user who clicks every list."""
    exposures_per_user = float(arm.exposures.sum()) / max(arm.user_count, arm.group_count)
    empty_share = int(np.count_nonzero(arm.exposures[arm.totals == 0])) / arm.group_count
    return arm.estimate_dispersion(1 + empty_share * max(0, exposures_per_user - 1))


def _estimate_revenue_dispersions(*arms: ArmSample) -> list[float]:
    total = sum(arm.total for arm in arms)
    mean_purchase = total / max(1, sum(arm.outcome_count for arm in arms))
    pooled = max(sum(arm.total_variance for arm in arms) / total, mean_purchase)
    # Spending is heavy-tailed, so the smaller dispersion is probably an underestimate.
    dispersions = (arm.estimate_dispersion(pooled) for arm in arms)
    return [max(dispersion, (dispersion + pooled) / 2) for dispersion in dispersions]


def _compute_min_ratio(
    numerator: float, numerator_low: float, denominator: float, denominator_high: float
) -> float:
    """Return the ratio r at which `numerator - r * denominator` has a lower limit of zero."""
    # The coefficients of a * r**2 - 2 * b * r + c = 0.
    a = denominator_high * (2 * denominator - denominator_high)
    b = numerator * denominator
    c = numerator_low * (2 * numerator - numerator_low)
    return c / (b + sqrt(max(0.0, b * b - a * c))) if numerator else 0.0
