"""Temperature scaling, calibration error, and the choice of thresholds on confidence."""

from collections.abc import Callable

import numpy as np
import scipy.optimize
import scipy.special

_TEMPERATURE_BOUNDS = (0.2, 1000)
_BINS = 15
# Precision must exceed its target by this many standard errors, which gives 90% confidence.
_Z_SCORE = 1.28


def calibrate(logits: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None) -> dict[str, float]:
    """Returns the best softmax temperature, and the log loss at that temperature.

    This loss selects checkpoints: it is less noisy than accuracy, and does not punish mere overconfidence.
    """
    rows = np.arange(len(targets))
    # Label smoothing of 1/(n+2) keeps a small, perfect validation set from driving probabilities to 1.
    smoothing = 1 / (len(targets) + 2)

    def loss(log_temperature: float, smoothing: float) -> float:
        log_probs = scipy.special.log_softmax(logits.astype(np.float64) / np.exp(log_temperature), axis=1)
        log_likelihood = np.average(log_probs[rows, targets], weights=weights)
        return float(-(1 - smoothing) * log_likelihood - smoothing * log_probs.mean())

    best = _best_log_temperature(lambda log_temperature: loss(log_temperature, smoothing))
    return {"loss": loss(best, 0), "temperature": float(np.exp(best))}


def binary_temperature(
    log_probs: Callable[[float], tuple[np.ndarray, np.ndarray]], true: np.ndarray
) -> float:
    """Returns the best temperature for binary labels. `log_probs` maps one to log P(yes) and log P(no)."""
    smoothing = 1 / (true.size + 2)
    soft_targets = np.where(true, 1 - smoothing, smoothing)

    def loss(log_temperature: float) -> float:
        log_yes, log_no = log_probs(np.exp(log_temperature))
        return float(-np.mean(soft_targets * log_yes + (1 - soft_targets) * log_no))

    return float(np.exp(_best_log_temperature(loss)))


def _best_log_temperature(loss: Callable[[float], float]) -> float:
    return float(scipy.optimize.minimize_scalar(loss, bounds=np.log(_TEMPERATURE_BOUNDS), method="bounded").x)


def reliability_diagram(confidence: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Returns a reliability diagram: the count, mean confidence and accuracy of each non-empty bin."""
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    counts, *totals = (np.bincount(bins, values) for values in (None, confidence, correct))
    used = counts > 0
    return np.column_stack([counts[used], *(total[used] / counts[used] for total in totals)])


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Returns the expected calibration error (ECE)."""
    counts, mean_confidence, accuracy = reliability_diagram(confidence, correct).T
    return float(np.average(np.abs(mean_confidence - accuracy), weights=counts))


def precision_curve(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the distinct confidences, highest first, how many rows reach each, and their precision."""
    order = np.argsort(-confidence)
    last_rows = np.flatnonzero(np.diff(confidence[order], append=-1))
    return confidence[order][last_rows], last_rows + 1, np.cumsum(correct[order])[last_rows] / (last_rows + 1)


def abstention_threshold(confidence: np.ndarray, correct: np.ndarray, target: float) -> float:
    """Returns the lowest threshold that reliably gives `target` precision, or 2 (abstain always) if none."""
    thresholds, counts, precision = precision_curve(confidence, correct)
    passing = np.flatnonzero(precision - target >= _Z_SCORE * np.sqrt(target * (1 - target) / counts))
    if not len(passing):
        return 2.0
    # The threshold lies halfway to the next confidence, since training and the export round differently.
    return float(np.mean(thresholds[passing[-1] : passing[-1] + 2]))


def count_informative_rows(answers: np.ndarray) -> int:
    """Returns the number of rows against which to count changed answers. It is lower if one answer dominates.

    If 1% of the texts are positive, changing 0.5% of all answers could lose half of the positives.
    """
    _, counts = np.unique(answers.astype(str), axis=0, return_counts=True)
    return min(len(answers), 2 * int(len(answers) - counts.max()))
