"""What makes probabilities honest, and says when they are too low to act on."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.optimize
import scipy.special

_TEMPERATURES = (0.2, 1000)
_BINS = 15
# Precision must reach its target with this many standard errors to spare, which is 90% confidence.
_CAUTION = 1.28


def calibrate(
    outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, float]:
    """Log loss varies less than accuracy, and after calibration it does not punish mere over-confidence."""
    rows = np.arange(len(targets))
    # One imagined mistake keeps a small, perfect validation set from asking for certainty.
    doubt = 1 / (len(targets) + 2)

    def loss(log_temperature: float, doubt: float) -> float:
        logs = scipy.special.log_softmax(outputs.astype(np.float64) / np.exp(log_temperature), axis=1)
        return float(-(1 - doubt) * np.average(logs[rows, targets], weights=weights) - doubt * logs.mean())

    best = _best_log_temperature(lambda log_temperature: loss(log_temperature, doubt))
    return {"loss": loss(best, 0), "temperature": float(np.exp(best))}


def binary_temperature(
    log_chances: Callable[[float], tuple[np.ndarray, np.ndarray]], true: np.ndarray
) -> float:
    """`log_chances` gives, for a temperature, the logs of the chances of yes and of no."""
    doubt = 1 / (true.size + 2)
    share = np.where(true, 1 - doubt, doubt)

    def loss(log_temperature: float) -> float:
        yes, no = log_chances(np.exp(log_temperature))
        return float(-np.mean(share * yes + (1 - share) * no))

    return float(np.exp(_best_log_temperature(loss)))


def _best_log_temperature(loss: Callable[[float], float]) -> float:
    return scipy.optimize.minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x


def reliability(confidence: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each band of confidence that has any: the count, the mean confidence and the share right."""
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    counts, *sums = (np.bincount(bins, values) for values in (None, confidence, right))
    used = counts > 0
    return np.column_stack([counts[used], *(one[used] / counts[used] for one in sums)])


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    counts, claimed, found = reliability(confidence, right).T
    return float(np.average(np.abs(claimed - found), weights=counts))


def precision_curve(confidence: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each different confidence from the highest, the rows that reach it, and the share of those right."""
    order = np.argsort(-confidence)
    lasts = np.flatnonzero(np.diff(confidence[order], append=-1))
    return confidence[order][lasts], lasts + 1, np.cumsum(right[order])[lasts] / (lasts + 1)


def abstention_threshold(confidence: np.ndarray, right: np.ndarray, target: float) -> float:
    """The lowest confidence from which answers are surely as precise as `target`, or else one over 1."""
    levels, rows, precision = precision_curve(confidence, right)
    sure = np.flatnonzero(precision - target >= _CAUTION * np.sqrt(target * (1 - target) / rows))
    if not len(sure):
        return 2.0
    # Halfway to the next row, since training and the export round differently.
    return float(np.mean(levels[sure[-1] : sure[-1] + 2]))
