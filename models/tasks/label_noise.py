"""Estimates which labels are wrong, from the outputs of models that have not learnt them.

A model disagrees with many labels that are right, simply because it is weak. So the labels are modelled as a
mixture: right ones follow the model's probabilities, and a share is drawn from all labels whatever the text.
That share and the model's temperature are fitted by maximum likelihood, and Bayes' rule then gives each row
its probability. Wrong labels are as rare as their class, so a rare class's hard rows do not pass for noise.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_NOISE_RATES = np.geomspace(1e-5, 0.6, 50)
_TEMPERATURES = np.geomspace(0.1, 4, 25)
# The noise rate is taken at the low end of its 95% profile-likelihood interval, so that a few hard rows in a
# small set are not mistaken for noise.
_LOG_LIKELIHOOD_DROP = 1.92
# A label counts as wrong from this probability. It is above one half, since it is itself an estimate.
LIKELY_WRONG = 0.6

# Given a temperature, returns the likelihood of each row's label if it is right, and if it is wrong.
type Likelihoods = Callable[[float], tuple[np.ndarray, np.ndarray]]


def probability_wrong(likelihoods: Likelihoods) -> np.ndarray:
    by_temperature = [likelihoods(temperature) for temperature in _TEMPERATURES]
    fits = np.array(
        [[np.log(sum(_joint(rate, *pair))).sum() for pair in by_temperature] for rate in _NOISE_RATES]
    )
    lowest = int(np.argmax(fits.max(axis=1) >= fits.max() - _LOG_LIKELIHOOD_DROP))
    right, wrong = _joint(_NOISE_RATES[lowest], *by_temperature[fits[lowest].argmax()])
    return wrong / (right + wrong)


def _joint(rate: float, if_right: np.ndarray, if_wrong: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (1 - rate) * if_right + 1e-300, rate * if_wrong
