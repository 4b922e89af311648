"""Turns predicted numbers into ordered grades, with thresholds fitted for quadratic kappa."""

from collections.abc import Sequence

import numpy as np

MAX_GRADE_COUNT = 20
MAX_FITTING_PASSES = 20


def find_grades(labels: np.ndarray) -> list[int]:
    """The range of `labels` if they are integers within a short one, and else empty."""
    if not len(labels) or (labels % 1).any() or not 0 < np.ptp(labels) < MAX_GRADE_COUNT:
        return []
    return list(range(int(labels.min()), int(labels.max()) + 1))


def get_midpoints(grades: Sequence[int]) -> list[float]:
    return [grade + 0.5 for grade in grades[:-1]]


def assign_grades(
    values: np.ndarray, grades: Sequence[int], thresholds: Sequence[float]
) -> np.ndarray:
    return np.asarray(grades[0] + np.searchsorted(thresholds, values))


def fit_thresholds(values: np.ndarray, labels: np.ndarray, grades: Sequence[int]) -> list[float]:
    """Maximizes quadratic kappa by coordinate ascent, starting from rounding.

    A threshold raises every value above it by one grade, so the sums that define kappa are suffix
    sums over the sorted values, and all positions of one threshold are scored at once.
    """
    order = np.argsort(values)
    values, labels, count = values[order].astype(float), labels[order].astype(float), len(values)
    thresholds = np.array(get_midpoints(grades))
    is_gap = np.r_[True, np.diff(values) > 0, True]
    candidates = np.r_[values[0] - 0.5, (values[1:] + values[:-1]) / 2, values[-1] + 0.5]

    def sum_with_step(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """The total for each position at which terms change from `lower` to `upper`."""
        return np.asarray(upper.sum() + np.r_[0, np.cumsum(lower - upper)])

    for _ in range(MAX_FITTING_PASSES):
        previous = thresholds.copy()
        for index, threshold in enumerate(previous):
            lower = grades[0] + np.searchsorted(np.sort(np.delete(thresholds, index)), values)
            error = sum_with_step((labels - lower) ** 2, (labels - lower - 1) ** 2)
            chance_error = (labels**2).sum() + sum_with_step(lower**2, (lower + 1) ** 2)
            chance_error -= 2 * labels.sum() * sum_with_step(lower, lower + 1) / count
            kappa = np.where(is_gap, 1 - error / np.maximum(chance_error, 1e-12), -np.inf)
            if kappa.max() > kappa[np.searchsorted(values, threshold, "right")] + 1e-12:
                thresholds[index] = candidates[kappa.argmax()]
        if (thresholds == previous).all():
            break
    return sorted(thresholds.tolist())
