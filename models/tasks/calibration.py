"""The temperature that makes a softmax's probabilities honest."""

from __future__ import annotations

import numpy as np
import scipy.optimize
import scipy.special

_TEMPERATURES = (0.2, 1000)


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

    best = scipy.optimize.minimize_scalar(
        loss, args=(doubt,), bounds=np.log(_TEMPERATURES), method="bounded"
    ).x
    return {"loss": loss(best, 0), "temperature": float(np.exp(best))}
